"""Settings from flags, environment variables and firsthop.toml."""

from pathlib import Path

import click
import pytest

from firsthop.cli.config import index_options, server_options
from firsthop.cli.config_file import SETTING_NAMES_BY_KEY
from firsthop.index.settings import Settings
from tests.support.data_directory import create_index


@click.command()
@server_options
def get_server_settings(settings):
    return settings


@click.command()
@index_options
def get_operator_settings(settings):
    return settings


def parse_settings(command, directory, *arguments):
    return command.main(["--data", str(directory), *arguments], standalone_mode=False)


def test_every_flag_is_a_configuration_key():
    flags = {option.opts[0].removeprefix("--"): option.name for option in get_server_settings.params}
    assert flags == SETTING_NAMES_BY_KEY | {"config": "config"}


def test_defaults_apply_without_a_file(tmp_path):
    assert parse_settings(get_server_settings, tmp_path) == Settings(data=tmp_path)


def test_flag_overrides_environment_which_overrides_file(tmp_path, monkeypatch):
    (tmp_path / "firsthop.toml").write_text(
        'port = 1\nworkers = 2\nname = "file"\n[limit]\ndatabase_connections = 3\nrequest-bytes = 4'
    )
    monkeypatch.setenv("FIRSTHOP_PORT", "10")
    monkeypatch.setenv("FIRSTHOP_WORKERS", "20")
    settings = parse_settings(get_server_settings, tmp_path, "--port", "8420", "--limit", "request_bytes=5")
    assert (settings.port, settings.workers, settings.name) == (8420, 20, "file")
    assert (settings.limits.database_connections, settings.limits.request_bytes) == (3, 5)


@pytest.mark.parametrize("command", [get_server_settings, get_operator_settings])
def test_file_accepts_common_variations(command, tmp_path):
    lines = [
        'Public_URL = "https://index.example"',
        'peers = "https://peer.example"',
        'allow-network = ["127.0.0.0/8"]',
        'port = "9000"',
        'catalogue = "no"',
        "resolve-token = 1234",
        'secret-file = "keys/index.key"',
        'oidc-issuer = { gitlab = "https://gitlab.example" }',
    ]
    (tmp_path / "firsthop.toml").write_text("\r\n".join(lines), encoding="utf-8-sig")
    settings = parse_settings(command, tmp_path)
    assert (settings.public_url, settings.peers) == ("https://index.example", ("https://peer.example",))
    assert (settings.port, settings.catalogue, settings.resolve_token) == (9000, False, "1234")
    assert settings.secret_file == tmp_path / "keys/index.key"
    assert settings.network.allow_networks == ("127.0.0.0/8",)
    assert settings.oidc_issuers == ("gitlab=https://gitlab.example",)


def test_config_flag_names_a_file_that_sets_the_data_directory(tmp_path):
    (tmp_path / "other.toml").write_text('data = "index"')
    settings = get_operator_settings.main(["--config", str(tmp_path / "other.toml")], standalone_mode=False)
    assert settings.data == tmp_path / "index"


def test_operator_commands_read_server_settings_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRSTHOP_PEER", "https://a.example https://b.example")
    monkeypatch.setenv("FIRSTHOP_TLS_CERT", "chain.pem")
    monkeypatch.setenv("FIRSTHOP_PORT", "tcp://127.0.0.1:1")
    settings = parse_settings(get_operator_settings, tmp_path)
    assert settings.peers == ("https://a.example", "https://b.example")
    assert (settings.tls_cert, settings.port) == (Path("chain.pem"), 8420)


def test_index_name_is_not_the_default_token_name(cli, tmp_path):
    create_index(tmp_path)
    (tmp_path / "firsthop.toml").write_text('name = "example"')
    assert cli("token", "new", "--data", tmp_path, "--json").json["name"] == "operator"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("port =", "is not TOML"),
        ("wokers = 2", "no setting 'wokers'; did you mean 'workers'?"),
        ("workers = 0", "invalid value for workers"),
        ('catalogue = "maybe"', "invalid value for catalogue"),
        ('host = ["a", "b"]', "takes one value"),
        ("secret-file = 1", "invalid value for secret-file"),
        ('ca-file = "absent.pem"', "ca-file names a missing file"),
        ("[limit]\npatience = 1", "fallback_timeout"),
    ],
)
def test_invalid_file_is_reported_with_its_cause(cli, tmp_path, content, expected):
    (tmp_path / "firsthop.toml").write_text(content)
    assert expected in cli("token", "new", "--data", tmp_path, expect=1).err
    assert not (tmp_path / "index.db").exists()
