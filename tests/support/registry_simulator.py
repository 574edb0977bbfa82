"""A simulated signing registry on the sandbox's web server, for injecting faults into the resolver."""

import itertools
import json
from urllib.parse import parse_qs, urlsplit

import msgspec
from msgspec.structs import replace

from firsthop.core.errors import NotFound, Revoked, Suspended
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.keys import PrivateKey
from firsthop.core.statements import Statement, sign_statement
from firsthop.core.subjects import parse_subject
from firsthop.core.targets import (
    ATTESTATION,
    Authority,
    BindingChange,
    BindingStatus,
    Feed,
    PublisherId,
    RevocationCheckRequest,
    RevocationCheckResponse,
    Target,
    Withdrawal,
    encode_envelope,
    sign_notice,
    sign_target_entry,
)
from firsthop.demo.sandbox import SiteResponse

CARD, MCP = "application/a2a-agent-card+json", "application/mcp-server-card+json"
CATALOG = "application/ai-catalog+json"
WEEK = 7 * 86400


def create_card(name="Orders", url="https://agents.example/orders"):
    interface = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    return {
        "name": name,
        "description": "Takes orders.",
        "version": "1.0.0",
        "supportedInterfaces": [interface],
        "capabilities": {},
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
        "skills": [{"id": "order", "name": "Order", "description": "Orders bread.", "tags": ["bread"]}],
    }


def create_catalog(*entries):
    return {"specVersion": "1.0", "entries": list(entries)}


def create_entry(identifier, url, target_type=CARD, **members):
    return {"identifier": identifier, "type": target_type, "url": url, **members}


def create_problem_response(problem):
    return SiteResponse(problem.document(), problem.status, {"Content-Type": "application/problem+json"})


class RegistrySimulator:
    """Responds correctly unless `response_overrides[path]` has a function that replaces the response."""

    def __init__(self, sandbox, clock, url="https://index.example"):
        self.url, self.clock, self._site = url, clock, sandbox.site
        self.keys, self.publisher = [PrivateKey.generate()], PrivateKey.generate()
        self.targets, self.response_overrides, self.position = {}, {}, 0
        self._sequences = itertools.count(1)
        routes = {
            "/resolve": self._handle_lookup,
            "/feed": self._handle_feed,
            "/revocation-check": self._handle_revocation_check,
            "/.well-known/agent-marketplace": self._handle_discovery,
        }
        for path, handler in routes.items():
            self._add_route(path, handler)

    def create_statement(self, subject, action="publish", key=None, **members):
        parsed = parse_subject(subject)
        defaults = {"index": self.url, "subject": parsed.name, "subject_type": parsed.type}
        statement = Statement(action=action, issued_at=to_utc_datetime(self.clock()), **defaults | members)
        return sign_statement(key or self.publisher, statement)

    def publish_binding(self, subject, url, target_type=CARD, key=None, **statement_members):
        """Publish a binding. `statement_members` go into both the statement and the target."""
        parsed, now, sequence = parse_subject(subject), self.clock(), next(self._sequences)
        for previous in self._list_targets(parsed.name, parsed.type):
            if previous.target_type == target_type and previous.status == "active":
                self.update_target(previous, status="superseded")
        id, statement_members = (
            f"binding-{sequence}",
            {"sequence": sequence, "target_type": target_type, "target_url": url} | statement_members,
        )
        self._add_route(f"/revocations/{id}", lambda _: self._create_status_response(id))
        target = Target(
            id=id,
            subject=parsed.name,
            subject_type=parsed.type,
            authority=Authority(
                type="https-domain-challenge", issuer=self.url, expires_at=to_utc_datetime(now + WEEK)
            ),
            revocation_url=f"{self.url}/revocations/{id}",
            publisher=PublisherId((key or self.publisher).public.did, "did"),
            status="active",
            issued_at=to_utc_datetime(now),
            revision=0,
            statement=self.create_statement(subject, key=key, **statement_members),
            **{
                "method": "artifact",
                "ttl": 3600,
                "valid_from": to_utc_datetime(now),
                "expires_at": to_utc_datetime(now + WEEK),
            }
            | statement_members,
        )
        return self.update_target(target)

    def attest_binding(self, subject, url, target_type=CARD):
        target = self.publish_binding(subject, url, target_type)
        return self.update_target(
            target, statement=None, authority=replace(target.authority, type=ATTESTATION)
        )

    def update_target(self, target, **members):
        """Store `target` with `members` replaced, at a new revision and without validation."""
        self.targets[target.id] = replace(target, revision=self.position + 1, **members)
        self.position += 1
        return self.targets[target.id]

    def create_lookup_response(self, *targets):
        return SiteResponse(
            encode_envelope(sign_target_entry(target, self.keys, "index.example")[1] for target in targets)
        )

    def override_response(self, response, path="/resolve"):
        self.response_overrides[path] = lambda _: response

    def get_requests(self, path):
        return [
            request for request in self._site.requests if request.url.partition("?")[0] == self.url + path
        ]

    def _add_route(self, path, handler):
        self._site.set_handler(
            self.url + path,
            lambda request: self.response_overrides.get(path, lambda response: response)(handler(request)),
        )

    def _list_targets(self, name, target_type):
        targets = [
            target
            for target in list(self.targets.values())
            if target.subject == name and target_type in (None, target.subject_type)
        ]
        return sorted(targets, key=lambda target: -target.revision)

    def _handle_discovery(self, _):
        return SiteResponse(
            {
                "name": "A registry",
                "protocol_versions": ["v2"],
                "manifest_url": f"{self.url}/catalogue",
                "signer_public_key": self.keys[0].public.base64,
            }
        )

    def _handle_lookup(self, request):
        lookup = json.loads(request.body)
        targets = [
            target
            for target in self._list_targets(lookup["identity"], lookup.get("identityType"))
            if target.status != "superseded"
        ]
        active_targets = [target for target in targets if target.status == "active"]
        checked_targets = [target for target in targets if target.target_url == lookup.get("checkTarget")]
        if checked_targets and checked_targets[0].status != "active":
            targets, active_targets = checked_targets[:1], []
        if active_targets:
            return self.create_lookup_response(*active_targets)
        if not targets:
            return create_problem_response(NotFound("no binding"))
        error_type = Suspended if targets[0].status == "suspended" else Revoked
        members = {"subjectType": targets[0].subject_type, "successor": targets[0].successor}
        return create_problem_response(
            error_type(targets[0].status, targets=msgspec.to_builtins(targets), **members)
        )

    def _handle_revocation_check(self, request):
        check, withdrawals = msgspec.json.decode(request.body, type=RevocationCheckRequest), []
        for checked in check.targets:
            targets = self._list_targets(checked.subject, checked.subject_type)
            latest = next((target for target in targets if target.target_url == checked.target_url), None)
            is_withdrawn = latest and latest.status in ("revoked", "suspended")
            withdrawals.append(Withdrawal(latest.status, latest.successor) if is_withdrawn else None)
        now = to_utc_datetime(self.clock())
        response = RevocationCheckResponse(
            request=check, position=self.position, withdrawals=withdrawals, issued_at=now
        )
        return SiteResponse(sign_notice(response, self.keys))

    def _handle_feed(self, request):
        position, since = self.position, parse_qs(urlsplit(request.url).query).get("since")
        since = int(since[0]) if since else None
        if request.headers.get("If-None-Match") == f'"{position}"':
            return SiteResponse(status=304)
        targets = list(self.targets.values())
        changed = [target for target in targets if since is not None and target.revision > since]
        subjects = {target.subject for target in changed}
        return self.create_feed_response(
            since=since,
            position=position,
            changes=[BindingChange(target.id, target.status, target.revision) for target in changed],
            related=[target.id for target in targets if target.subject in subjects and target not in changed],
        )

    def create_feed_response(self, **members):
        defaults = {"position": self.position, "gap": False, "changes": [], "related": []}
        return SiteResponse(
            sign_notice(Feed(issued_at=to_utc_datetime(self.clock()), **defaults | members), self.keys)
        )

    def _create_status_response(self, id):
        target = self.targets[id]
        status = BindingStatus(
            id=id, status=target.status, revision=target.revision, issued_at=to_utc_datetime(self.clock())
        )
        return SiteResponse(sign_notice(status, self.keys))
