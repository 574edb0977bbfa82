"""Test helpers for publishing: an in-process registry on the fake clock, publishers and domain proofs."""

import asyncio
import itertools
import json
import re

import msgspec

from firsthop.core.errors import Problem
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.keys import PrivateKey
from firsthop.core.reports import EventRecord
from firsthop.core.statements import Statement, Submission, sign_statement
from firsthop.core.subjects import parse_subject
from firsthop.core.targets import ResolveRequest, verify_target
from firsthop.evidence.domain import format_proof_file, format_txt_record, get_proof_file_url, get_txt_name
from firsthop.evidence.model import Grant
from firsthop.index.registry.rechecks import recheck_due_proofs
from firsthop.index.services import Services

CARD, MCP = "application/a2a-agent-card+json", "application/mcp-server-card+json"
URL = "https://cards.example/a.json"


def publish_domain_proof(sandbox, domain, index_url, *dids, by="txt", lowest=0):
    """Replace the proof of `domain` with one that lists exactly `dids`."""
    grants = [Grant(did, index_url, lowest) for did in dids]
    if by == "file":
        sandbox.site.put(get_proof_file_url(domain), format_proof_file(grants))
    elif grants:
        sandbox.zone.put(get_txt_name(domain), "TXT", *map(format_txt_record, grants))
    else:
        sandbox.zone.remove(get_txt_name(domain))


def get_mailed_code(sandbox):
    return re.search(r"Your code: (\S+)", sandbox.mailbox.messages[-1].text)[1]


def decode_records(receipts):
    return [msgspec.json.decode(receipt.record, type=EventRecord) for receipt in receipts]


class SigningPublisher:
    """A key that signs statements with increasing sequence numbers and submits them."""

    def __init__(self, registry):
        self.registry, self.key = registry, PrivateKey.generate()
        self.did = self.key.public.did
        self._sequence = itertools.count(1)

    def sign_statement(self, action, subject=None, **members):
        parsed = subject and parse_subject(subject)
        members = {
            "index": self.registry.index.identity.url,
            "issued_at": to_utc_datetime(self.registry.clock()),
            "sequence": next(self._sequence),
            "subject": parsed and parsed.name,
            "subject_type": parsed and parsed.type,
        } | members
        return sign_statement(self.key, Statement(action=action, **members))

    def submit_statement(self, action, subject=None, credential=None, **members):
        return self.registry.submit_token(self.sign_statement(action, subject, **members), credential)

    def publish_binding(self, subject, url=URL, type=CARD, **members):
        return self.submit_statement(
            "publish", subject, target_url=url, target_type=type, **members
        ).bindings[0]

    def publish_by_mail(self, subject, url=URL, **members):
        assert (
            self.registry.get_error_code(lambda: self.publish_binding(subject, url, **members))
            == "unauthorized"
        )
        return self.publish_binding(
            subject, url, credential=get_mailed_code(self.registry.sandbox), **members
        )

    def delegate_subject(self, subject, to, seconds=86400):
        return self.submit_statement(
            "delegate", subject, delegate=to.did, expires_at=to_utc_datetime(self.registry.clock() + seconds)
        )

    def get_binding_report(self, subject):
        [report] = self.submit_statement("status", subject).bindings
        return report


class RegistryHarness:
    """A synchronous wrapper around the registry services of `index`."""

    def __init__(self, index, sandbox, clock):
        self.index, self.sandbox, self.clock = index, sandbox, clock
        self.services = Services(index)
        self.operator = self.services.operator
        self._runner = asyncio.Runner()
        self.run = self._runner.run

    def close(self):
        self.run(self.services.aclose())
        self._runner.close()

    def create_publisher(self):
        return SigningPublisher(self)

    def create_domain_owner(self, domain, **proof_options):
        publisher = self.create_publisher()
        self.prove_domain(domain, publisher, **proof_options)
        return publisher

    def prove_domain(self, domain, *publishers, **proof_options):
        """Publish the proof and advance the clock past `limits.proof_reuse`."""
        publish_domain_proof(
            self.sandbox,
            domain,
            self.index.identity.url,
            *(publisher.did for publisher in publishers),
            **proof_options,
        )
        self.clock.advance(self.index.limits.proof_reuse + 1)

    def submit_token(self, token, credential=None):
        return self.run(self.services.registry.submit_statement(Submission(token, credential)))

    def resolve_targets(self, identity, type=None, **members):
        entries = self.run(self.services.lookup.get_entries(ResolveRequest(identity, type, **members)))
        return [
            verify_target(json.loads(entry)["data"], self.index.identity.keys[0].public) for entry in entries
        ]

    def get_error_code(self, operation):
        try:
            operation()
        except Problem as problem:
            return problem.code
        return "ok"

    def resolve_urls(self, identity, type=None, **members):
        """Return the resolved URLs, or the error code."""
        try:
            return [target.target_url for target in self.resolve_targets(identity, type, **members)]
        except Problem as problem:
            return problem.code

    def advance_days_and_recheck(self, days):
        for _ in range(days):
            self.clock.advance(86400)
            self.run(recheck_due_proofs(self.index, self.services.writer, self.services.evidence))
