"""Loopback servers for the demo and tests: a certificate authority, a web host, DNS and SMTP."""

from firsthop.demo.sandbox.mailbox import MailMessage
from firsthop.demo.sandbox.servers import Sandbox
from firsthop.demo.sandbox.site import SiteRequest, SiteResponse

__all__ = ["MailMessage", "Sandbox", "SiteRequest", "SiteResponse"]
