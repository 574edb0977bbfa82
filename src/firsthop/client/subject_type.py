"""Determines whether a bare x@y in a write is an agent-name or an email."""

import secrets

import msgspec

from firsthop.client.statement_client import StatementClient
from firsthop.core.errors import MalformedRequest, NotFound, Reason, Unauthorized, Unavailable
from firsthop.core.keys import PrivateKey
from firsthop.core.reports import StatusReport, WriteResult
from firsthop.core.statements import Action
from firsthop.core.subjects import Subject

# These need an existing binding, so only a domain that the index already knows can make x@y an agent-name.
_BINDING_ACTIONS: tuple[Action, ...] = ("revoke", "suspend", "reactivate", "renew")


class _TypeHint(msgspec.Struct, rename="camel"):
    bare_means_email: bool


class SubjectTypeSelector:
    """Selects the type of a bare subject through `client`, without changing a binding or creating a claim."""

    def __init__(self, client: StatementClient) -> None:
        self._client = client
        self._proved_domains: set[str | None] = set()

    async def select_type(self, subject: Subject, action: Action, *, has_credential: bool) -> Subject:
        """Return the bare `subject` with the type that `action` applies to.

        That is the type of this key's existing bindings; else email if `has_credential`; else agent-name if
        the index knows the domain or finds a proof there; else email. Raise MalformedRequest if the key has
        bindings of both types.
        """
        agent_name, email = subject.with_type("agent-name"), subject.with_type("email")
        reports = (await self._client.send_statement(StatusReport, "status", subject)).bindings
        bound_types = {report.subject_type for report in reports if report.status != "pending"}
        if len(bound_types) > 1:
            raise MalformedRequest(
                f"this key has {agent_name} as an agent-name and as an email; give the subject type"
                " with --subject-type or subject_type"
            )
        if bound_types or has_credential:
            return agent_name if bound_types == {"agent-name"} else email
        if action == "revoke" and any(report.subject_type == "agent-name" for report in reports):
            return agent_name  # to drop the pending claim
        if subject.domain in self._proved_domains:
            return agent_name
        return email if await self._is_email(agent_name, action) else agent_name

    async def _is_email(self, agent_name: Subject, action: Action) -> bool:
        """Read the index's `bareMeansEmail`, which the protocol reports only in a rejection.

        The statement names a random target type or delegate, so it is always rejected and has no effect.
        A private index checks the key's evidence first, as it does for any statement.
        """
        checks_evidence = action not in _BINDING_ACTIONS
        try:
            if checks_evidence:
                delegate = PrivateKey.generate().public.did
                await self._client.send_statement(WriteResult, "undelegate", agent_name, delegate=delegate)
            else:
                target_type = f"application/x-{secrets.token_hex(16)}"
                await self._client.send_statement(WriteResult, "suspend", agent_name, target_type=target_type)
        except (NotFound, Unauthorized, Unavailable) as error:
            if isinstance(error, NotFound):
                if checks_evidence:
                    self._proved_domains.add(agent_name.domain)
            elif error.reason not in (Reason.EVIDENCE_NEEDED, Reason.EVIDENCE_UNREACHABLE):
                raise
            hint = error.parse_members(_TypeHint)
            return hint is not None and hint.bare_means_email
        return False
