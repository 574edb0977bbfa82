"""Tests of TLS, reverse proxies and the path prefix."""

import signal
import ssl
import urllib.request

import pytest
import trustme
from msgspec.structs import replace

from firsthop.web import preflight
from tests.support.system import wait_until
from tests.support.workload import Workload, resolve_subject, send_request

MISS_LIMIT_ARGUMENTS = ("--limit", "misses_per_minute=3")


def get_miss_statuses(url, *forwarded_for):
    return [
        resolve_subject(url, "absent.example", {"x-forwarded-for": value}).status for value in forwarded_for
    ]


@pytest.fixture(scope="module")
def proxied_server(serve_module):
    proxies = ("--trusted-proxy", "127.0.0.1", "--trusted-proxy", "10.0.0.0/8")
    return serve_module("--public-url", "https://index.example/registry/", *proxies, *MISS_LIMIT_ARGUMENTS)


def test_forwarded_for_is_ignored_without_trusted_proxy(serve):
    assert get_miss_statuses(serve(*MISS_LIMIT_ARGUMENTS).url, *(f"192.0.2.{n}" for n in range(4))) == [
        404,
        404,
        404,
        429,
    ]


def test_proxied_clients_have_separate_limits(proxied_server):
    assert get_miss_statuses(proxied_server.url, *["192.0.2.1"] * 4, "192.0.2.2") == [404, 404, 404, 429, 404]


@pytest.mark.parametrize(
    "header_template",
    [
        "198.51.100.{n}, 192.0.2.10",  # the leftmost address is client-controlled
        "198.51.100.{n}, 192.0.2.11, 10.0.0.{n}",
        "192.0.2.12:500{n}",
        "2001:db8::{n}",
        "nonsense{n}",
    ],
)
def test_header_variants_share_one_rate_limit(proxied_server, header_template):
    assert get_miss_statuses(proxied_server.url, *(header_template.format(n=n) for n in range(1, 5))) == [
        404,
        404,
        404,
        429,
    ]


def test_non_ascii_header_causes_no_server_error(proxied_server):
    assert get_miss_statuses(proxied_server.url, "\xff, 192.0.2.20")[0] in (400, 404)


@pytest.mark.parametrize("prefix", ["", "/registry"])
def test_routes_match_with_and_without_prefix(proxied_server, home, prefix):
    base_url, public_url = proxied_server.url + prefix, "https://index.example/registry"
    spoofed_headers = {"host": "evil.example", "x-forwarded-host": "evil.example"}
    assert (
        send_request(base_url + "/.well-known/agent-marketplace", headers=spoofed_headers).json["log_url"]
        == public_url + "/log"
    )
    assert send_request(base_url + "/openapi.json").json["servers"] == [{"url": public_url}]
    workload = Workload(public_url, home)
    workload.run_publisher(base_url, "publish")
    assert workload.verify_durability(base_url).checkpoint.startswith("index.example/registry/log\n")


def write_certificates(output_directory):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(output_directory / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(output_directory / "cert.pem")
    certificate.private_key_pem.write_to_path(output_directory / "key.pem")


def test_tls_is_served_and_sighup_reloads_certificate(serve, cli, tmp_path):
    write_certificates(tmp_path)
    server = serve("--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem")
    assert cli("audit", "--index", server.url, "--json", expect=3).json["reason"] == "tls"
    cli("audit", "--index", server.url, "--ca-file", tmp_path / "ca.pem")
    assert send_request(server.url + "/health").status == 0
    tls12_context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    tls12_context.maximum_version = ssl.TLSVersion.TLSv1_2
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls12_context)
    )
    with opener.open(server.url + "/ready") as response:
        assert response.status == 200
    write_certificates(tmp_path)
    server.process.send_signal(signal.SIGHUP)
    audit_arguments = (
        "audit",
        "--index",
        server.url,
        "--ca-file",
        (tmp_path / "ca.pem").rename(tmp_path / "new.pem"),
    )
    wait_until(lambda: cli(*audit_arguments, expect=None).status == 0)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"public_url": None}, []),
        ({"public_url": None, "host": "0.0.0.0"}, ["no --public-url"]),
        ({"public_url": "http://index.example"}, ["refuse plain http"]),
        ({"public_url": "https://index.example"}, ["no --trusted-proxy"]),
        ({"public_url": "https://index.example", "trusted_proxies": ("127.0.0.1",)}, []),
    ],
)
def test_startup_warnings_name_missing_settings(open_index, fields, expected):
    index = open_index(**fields)
    warnings = list(preflight.list_startup_warnings(index.settings, index.identity))
    assert len(warnings) == len(expected)
    assert all(expected_text in warning for expected_text, warning in zip(expected, warnings, strict=True))
    assert (
        "recovery is pending"
        in list(
            preflight.list_startup_warnings(index.settings, replace(index.identity, recovery_pending=True))
        )[-1]
    )
