"""Stores the messages that the sandbox's SMTP server receives."""

import email
import email.policy
from dataclasses import dataclass
from email.message import EmailMessage

from aiosmtpd.smtp import Envelope


@dataclass(frozen=True)
class MailMessage:
    """A received message, for one recipient."""

    to: str
    """The envelope's recipient."""
    subject: str
    text: str
    message: EmailMessage


class Mailbox:
    """An aiosmtpd handler that appends to `messages`."""

    def __init__(self) -> None:
        self.messages: list[MailMessage] = []

    async def handle_DATA(self, _server: object, _session: object, envelope: Envelope) -> str:
        """Store the message once for each envelope recipient."""
        message = email.message_from_bytes(envelope.original_content or b"", policy=email.policy.default)
        text = message.get_content().replace("\r\n", "\n")
        self.messages += [MailMessage(to, str(message["Subject"]), text, message) for to in envelope.rcpt_tos]
        return "250 OK"
