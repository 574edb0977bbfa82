"""Sends mail through the operator's SMTP server. Verified TLS is required except on loopback."""

import asyncio
from email.headerregistry import Address
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate, make_msgid, parseaddr
from urllib.parse import unquote, urlsplit

from firsthop.core.errors import ConfigurationError, MalformedRequest, Reason, Unavailable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import Limits
from firsthop.core.subjects import parse_subject
from firsthop.core.urls import is_loopback, normalize_host_name
from firsthop.net.dialer import Dialer, convert_connection_error
from firsthop.net.policy import NetworkPolicy, parse_ip_literal

_DEFAULT_PORTS = {"smtp": 587, "smtps": 465, "smtp+plain": 25}
# Long lines are not folded, so that a link or a key can be copied from the raw message.
_MESSAGE_POLICY = SMTP.clone(max_line_length=998, cte_type="7bit")


class Mailer:
    """An SMTP client for one server and one sender address."""

    def __init__(self, url: str, sender: str, policy: NetworkPolicy, limits: Limits) -> None:
        """Raise MalformedRequest if `url` or `sender` is invalid. The message never includes the password."""
        self._dialer, self._limits = Dialer(policy, limits), limits
        try:
            self._url = urlsplit(url.strip())
            host = self._url.hostname or ""
            self._host = str(parse_ip_literal(host) or normalize_host_name(host))
            self._port = self._url.port or _DEFAULT_PORTS[self._url.scheme]
            if (
                self._url.scheme not in _DEFAULT_PORTS
                or self._url.path.strip("/")
                or "?" in url
                or "#" in url
            ):
                raise ValueError
        except ValueError, KeyError, MalformedRequest:
            raise ConfigurationError(
                "--smtp takes smtp://user:password@host:587 (STARTTLS) or smtps://user:password@host:465, "
                "with any / ? # in the password percent-encoded"
            ) from None
        if self._url.scheme == "smtp+plain" and not is_loopback(self._host):
            raise ConfigurationError("--smtp: smtp+plain is allowed only for a relay on loopback")
        name, address = parseaddr(sender)
        local_part, _, domain = address.rpartition("@")
        if not (sender.isprintable() and local_part.isascii() and local_part and domain):
            raise ConfigurationError(
                f"--mail-from takes an address such as index@example.com, not {format_truncated_repr(sender)}"
            )
        self._sender = Address(name, local_part, normalize_host_name(domain))

    async def send_mail(self, to: str, subject: str, text: str) -> None:
        """Send a plain text message with `subject` and the body `text` to the address `to`.

        Raise MalformedRequest if `to` or `subject` is invalid, and Unavailable if delivery fails.
        """
        import aiosmtplib

        recipient = parse_subject(to, "email").name
        message = self._compose_message(recipient, subject, text)
        try:
            async with asyncio.timeout(self._limits.mail_seconds):
                await self._deliver_message(recipient, message)
        except TimeoutError:
            raise Unavailable("the mail server did not answer in time", reason=Reason.TIMEOUT) from None
        except OSError as error:
            raise convert_connection_error("the mail server", error) from None
        except aiosmtplib.SMTPException as error:
            raise Unavailable(
                f"the mail was not sent: {format_truncated_repr(str(error), 200)}", reason=Reason.MAIL
            ) from None

    def _compose_message(self, recipient: str, subject: str, text: str) -> bytes:
        # An RFC 2047 encoded word can decode to a line break.
        if not (subject.isprintable() and _MESSAGE_POLICY.header_factory("Subject", subject).isprintable()):
            raise MalformedRequest(
                f"the subject {format_truncated_repr(subject)} contains a control character"
            )
        message = EmailMessage(_MESSAGE_POLICY)
        message["From"] = self._sender
        message["Subject"] = subject
        message["Date"] = formatdate()
        message["Message-ID"] = make_msgid(domain=self._sender.domain)
        message["Auto-Submitted"] = "auto-generated"
        message.set_content(text)
        # To is written verbatim: the email package would decode a local part that resembles an encoded word.
        return f"To: {recipient}\r\n".encode() + message.as_bytes()

    async def _deliver_message(self, recipient: str, message: bytes) -> None:
        import aiosmtplib

        scheme, user, password = self._url.scheme, self._url.username, self._url.password
        start_tls = None if is_loopback(self._host) else True  # None: use STARTTLS if offered
        await aiosmtplib.send(
            message,
            sender=self._sender.addr_spec,
            recipients=[recipient],
            hostname=self._host,
            local_hostname=self._sender.domain,
            username=unquote(user) if user else None,
            password=unquote(password) if password else None,
            use_tls=scheme == "smtps",
            start_tls=start_tls if scheme == "smtp" else False,
            tls_context=self._dialer.tls_context,
            sock=await self._dialer.connect(self._host, self._port, trusted=True),
        )
