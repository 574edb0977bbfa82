"""An index and its clients, driven only through the command line and HTTP, so that any release can run it."""

import base64
import json
import re
import ssl
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import httpx
from nacl.signing import SigningKey

from firsthop.demo.sample_data import CARD_TYPE, create_agent_card
from firsthop.demo.sandbox import Sandbox
from tests.support.releases import Release

INDEX_URL = "https://index.example"


def get_card_url(card_name):
    return f"https://cards.example/{card_name}.json"


@dataclass(frozen=True)
class Deployment:
    """The index at INDEX_URL, stored in `data_directory` and served on `port`, as `release` operates it.

    Each user is a name, with a client home of that name under `homes_directory`.
    """

    release: Release
    sandbox: Sandbox
    data_directory: Path
    homes_directory: Path
    port: int

    def with_release(self, release):
        return replace(self, release=release)

    @contextmanager
    def run_server(self, *arguments):
        options = [*self.sandbox.server_arguments, *self.sandbox.get_tls_arguments("index.example")]
        options += ["--public-url", INDEX_URL, *arguments]
        with self.release.create_server(self.data_directory, *options, port=self.port):
            yield self

    def send_request(self, method, path, **options):
        context = ssl.create_default_context(cafile=self.sandbox.network.ca_file)
        url = f"https://127.0.0.1:{self.port}{path}"
        return httpx.request(method, url, verify=context, trust_env=False, timeout=30, **options)

    def run_local(self, user, *arguments, expect=0):
        """Run a command that takes no network options."""
        return self.release.run_command(*arguments, home=self.homes_directory / user, expect=expect)

    def run_online(self, user, *arguments, expect=0):
        """Run a command with the network options that lead to the sandbox and to this index."""
        route = ["--connect-to", f"index.example:443:127.0.0.1:{self.port}"]
        return self.run_local(user, *arguments, *route, *self.sandbox.client_arguments, expect=expect)

    def run_client(self, user, *arguments, expect=0):
        return self.run_online(user, *arguments, "--index", INDEX_URL, expect=expect)

    def run_operator(self, *arguments, expect=0):
        return self.run_local("operator", *arguments, "--data", self.data_directory, expect=expect)

    def run_operator_online(self, *arguments):
        return self.run_online("operator", *arguments, "--data", self.data_directory)

    def get_did(self, user):
        """Return the did:key of `user`, creating the key at the first call."""
        has_key = (self.homes_directory / user / "publisher.key").exists()
        return self.run_local(user, "key", "show" if has_key else "new")["did"]

    def host_card(self, card_name):
        """Serve an agent card whose endpoint is https://agents.example/CARD_NAME, and return its URL."""
        card = create_agent_card(card_name, f"https://agents.example/{card_name}", "Takes orders.")
        self.sandbox.site.put(get_card_url(card_name), card)
        return get_card_url(card_name)

    def set_dns_proof(self, domain, *users):
        records = [f"v=firsthop1 key={self.get_did(user)} index={INDEX_URL}" for user in users]
        self.sandbox.zone.put(f"_firsthop.{domain}", "TXT", *records)

    def publish_card(self, user, subject, card_name, *options, expect=0):
        target = ["--target", self.host_card(card_name), "--target-type", CARD_TYPE]
        return self.run_client(user, "publish", subject, *target, *options, expect=expect)

    def request_mail_code(self, user, subject, card_name):
        self.publish_card(user, subject, card_name, expect=1)
        return re.search(r"code: (\S+)", self.sandbox.mailbox.messages[-1].text)[1]

    def resolve_card_name(self, user, subject):
        """Return the name of the card that `subject` resolves to, or else the error code."""
        result = self.run_client(user, "resolve", subject, expect=None)
        return result.get("code") or result["endpoint"]["url"].removeprefix("https://agents.example/")

    def sign_statement(self, user, **members):
        """Return a statement of `user` in the wire format, as a compact JWS."""
        jwk = json.loads((self.homes_directory / user / "publisher.key").read_text())
        key = SigningKey(base64.urlsafe_b64decode(jwk["d"] + "="))
        header = {"alg": "EdDSA", "kid": self.get_did(user), "typ": "firsthop-statement+jws"}
        statement = {"index": INDEX_URL, "issuedAt": format_timestamp(time.time())} | members
        signing_input = ".".join(encode_base64url(json.dumps(part).encode()) for part in (header, statement))
        return f"{signing_input}.{encode_base64url(key.sign(signing_input.encode()).signature)}"


def encode_base64url(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def format_timestamp(unix_seconds):
    return datetime.fromtimestamp(unix_seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
