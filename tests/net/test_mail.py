"""The mailer against aiosmtpd."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from aiosmtpd.smtp import SMTP, AuthResult
from msgspec.structs import replace

from firsthop.core.errors import MalformedRequest, Unavailable
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.net.mail import Mailer

pytestmark = pytest.mark.filterwarnings("ignore:Session.login_data")


@asynccontextmanager
async def run_smtp_server(sandbox, ssl=None, **options):
    """Run an SMTP server. Yield its port, and a policy that routes mail.example to it."""

    def create_session():
        return SMTP(sandbox.mailbox, hostname="mail.example", **options)

    async with await asyncio.get_running_loop().create_server(
        create_session, "127.0.0.1", 0, ssl=ssl
    ) as server:
        port = server.sockets[0].getsockname()[1]
        yield port, replace(sandbox.network, connect_to=(f"mail.example::127.0.0.1:{port}",))


async def send_test_mail(url, policy, to="john@example.net", subject="Hello", limits=DEFAULT_LIMITS):
    await Mailer(url, "The Index <index@index.example>", policy, limits).send_mail(
        to, subject, "Grüße\n.\nend\n"
    )


async def test_message_is_delivered_over_starttls_with_login(sandbox):
    def authenticate_user(_server, _session, _envelope, _mechanism, credentials):
        return AuthResult(success=credentials == (b"me@index.example", b"p/w#"), handled=False)

    tls = sandbox.authority.get_context("mail.example")
    async with run_smtp_server(
        sandbox, tls_context=tls, authenticator=authenticate_user, auth_required=True
    ) as (_, policy):
        await send_test_mail("smtp://me%40index.example:p%2Fw%23@mail.example", policy, subject="Grüße")
        with pytest.raises(Unavailable, match="535"):
            await send_test_mail("smtp://me:wrong@mail.example", policy)
    [mail] = sandbox.mailbox.messages
    assert (mail.to, mail.subject, mail.text) == ("john@example.net", "Grüße", "Grüße\n.\nend\n")
    assert mail.message["From"] == "The Index <index@index.example>"


async def test_smtps_uses_implicit_tls(sandbox):
    async with run_smtp_server(sandbox, ssl=sandbox.authority.get_context("mail.example")) as (_, policy):
        await send_test_mail("smtps://mail.example", policy)
    assert len(sandbox.mailbox.messages) == 1


async def test_tls_is_optional_only_on_loopback(sandbox):
    async with run_smtp_server(sandbox) as (port, policy):
        with pytest.raises(Unavailable, match="STARTTLS"):
            await send_test_mail("smtp://mail.example", policy)
        assert not sandbox.mailbox.messages
        await send_test_mail(f"smtp://127.0.0.1:{port}", policy)
    assert len(sandbox.mailbox.messages) == 1


async def test_wrong_certificate_fails_except_with_smtp_plain(sandbox):
    async with run_smtp_server(sandbox, tls_context=sandbox.authority.get_context("other.example")) as (
        port,
        policy,
    ):
        with pytest.raises(Unavailable, match="certificate of the mail server was refused"):
            await send_test_mail("smtp://mail.example", policy)
        assert not sandbox.mailbox.messages
        await send_test_mail(f"smtp+plain://127.0.0.1:{port}", replace(policy, ca_file=None))
    assert len(sandbox.mailbox.messages) == 1


async def test_missing_greeting_times_out(sandbox):
    with pytest.raises(Unavailable, match="in time"):
        await send_test_mail(
            f"smtp://127.0.0.1:{sandbox.dns_port}", sandbox.network, limits=Limits(mail_seconds=0.1)
        )


@pytest.mark.parametrize(
    "fields",
    [
        {"to": "a@example.net\r\nBcc: b@example.net"},
        {"to": "a@example.net,b@example.net"},
        {"subject": "Hello\nBcc: b@example.net"},
        {"subject": "Hello =?utf-8?q?=0D=0ABcc:_b@example.net?="},
    ],
)
async def test_header_injection_is_rejected(sandbox, fields):
    with pytest.raises(MalformedRequest):
        await send_test_mail(sandbox.smtp, sandbox.network, **fields)
    assert not sandbox.mailbox.messages


@pytest.mark.parametrize(
    "url",
    ["mail.example:587", "http://a:s3cret@mail.example:25", "smtp://a:s3cret/x@mail.example", "smtp://"],
)
def test_invalid_url_error_omits_password(sandbox, url):
    with pytest.raises(MalformedRequest, match="--smtp takes") as error_info:
        Mailer(url, "index@index.example", sandbox.network, DEFAULT_LIMITS)
    assert "s3cret" not in error_info.value.detail
