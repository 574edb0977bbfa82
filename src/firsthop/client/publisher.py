"""The publisher API: one key's writes to one index, and its status and history there."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import msgspec

from firsthop.client.checkpoints import CheckpointStore
from firsthop.client.fleet.apply import PlanExecutor, fetch_plan
from firsthop.client.fleet.manifest import Manifest
from firsthop.client.fleet.plan import Plan, PlanStep
from firsthop.client.pins import PinStore, get_or_pin_key
from firsthop.client.receipts import ReceiptStore
from firsthop.client.state import read_key_file
from firsthop.client.statement_client import StatementClient
from firsthop.client.subject_type import SubjectTypeSelector
from firsthop.client.sync import SyncClient, create_sync_method
from firsthop.core import statements
from firsthop.core.errors import MalformedRequest, Reason, Unauthorized, Unverifiable
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.keys import PrivateKey, PublicKey
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.core.listings import ListingReport
from firsthop.core.receipts import Receipt
from firsthop.core.reports import (
    BindingReport,
    ControlReport,
    HistoryPage,
    RecheckReport,
    StatusReport,
    WriteResult,
)
from firsthop.core.statements import Action, Method
from firsthop.core.subjects import Subject, parse_subject
from firsthop.core.targets import Target, verify_target
from firsthop.core.urls import normalize_index_url
from firsthop.evidence.model import build_token_audience
from firsthop.net.http import Fetcher
from firsthop.net.policy import NetworkPolicy

_DEFAULT_NETWORK = NetworkPolicy()


class AsyncPublisher:
    """Publishes and withdraws bindings at one index, as one key.

    A write returns once it is durable, and its receipts are saved under `home`.

    Args:
        index: The index's base URL.
        key: The publisher's private key, or the path of its key file.
        index_key: The index's public key in base64, used instead of the stored pin.
        network: DNS, TLS and private-address settings.
        home: The client state directory, used instead of FIRSTHOP_HOME.
        limits: Size limits and timeouts.

    The methods share these arguments:
        subject: The identity, in any spelling.
        subject_type: Distinguishes an "agent-name" from an "email" with the same text.
        credential: A mailed code, an OIDC token or a JWT-SVID.

    In addition to its own errors, any method can raise:
        MalformedRequest: An argument is invalid.
        Unauthorized: The key may not write the subject. With the reason "evidence-needed",
            `members["steps"]` lists the ways to supply evidence.
        RateLimited: A rate limit or quota was exceeded.
        Unavailable: The index or the evidence could not be reached.
    """

    def __init__(
        self,
        index: str,
        key: PrivateKey | Path | str,
        *,
        index_key: str | None = None,
        network: NetworkPolicy = _DEFAULT_NETWORK,
        home: Path | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        key = key if isinstance(key, PrivateKey) else read_key_file(Path(key))
        self.index, self.did = normalize_index_url(index), key.public.did
        self._index_key = PublicKey.parse(index_key) if index_key else None
        self._fetcher = Fetcher(network, limits)
        self._pins, self._receipt_store = PinStore(home), ReceiptStore(home)
        self._statement_client = StatementClient(
            self.index, key, self._fetcher, limits, CheckpointStore(home, self.index)
        )
        self._type_selector = SubjectTypeSelector(self._statement_client)
        self.receipts: list[Receipt] = []
        """The receipts of the latest write."""
        self.listing: ListingReport | None = None
        """The listing status that the latest `publish` returned, or None if that binding is not listed."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Save a checkpoint that covers this publisher's writes, and close the HTTP connections."""
        await self._statement_client.refresh_checkpoint()
        await self._fetcher.aclose()

    async def publish(
        self,
        subject: str,
        target: str,
        target_type: str,
        *,
        subject_type: str | None = None,
        method: Method = "artifact",
        target_digest: str | None = None,
        ttl: int | None = None,
        valid_from: datetime | None = None,
        expires_at: datetime | None = None,
        successor: str | None = None,
        list: bool | None = None,
        unless_revoked: bool = False,
        credential: str | None = None,
    ) -> Target:
        """Bind `subject` to `target`, superseding any binding of the same `target_type`.

        Args:
            target: The next hop: an https URL, or a dns: URI for a DNS-AID path.
            target_type: The target's media type.
            method: "artifact" for a document to fetch, or "gateway" for a URL to return as it is.
            target_digest: The "sha256:HEX" digest that the target's bytes must have.
            ttl: How long resolvers may cache the binding, in seconds.
            valid_from: When the binding starts to resolve; by default, immediately.
            expires_at: When the binding expires, even if its evidence is still valid.
            successor: The subject that resolvers should use after that.
            list: True offers the subject and its descriptor's skills or tools to the index's public
                catalogue, False removes them, and None keeps the present choice. See `listing`.
            unless_revoked: Raise Revoked instead of ending a revocation of this target or target type.

        Returns:
            The binding, verified with the index's key. If it supersedes a suspended binding, its `status`
            is "suspended" until `reactivate`.

        Raises:
            Suspended: The operator has suspended `subject`.
            Unauthorized: `list` is True, and the key is a delegate or the index accepts no listings.
            MalformedRequest: With the reason "listing-unsupported", the binding was published, but the
                index runs a release without listings.
            Unverifiable: The returned binding is invalid, or differs from the request.
        """
        parsed = parse_subject(subject, subject_type)
        target_type = statements.normalize_media_type(target_type)
        members = {
            "target_type": target_type,
            "target_url": statements.normalize_target_url(target, target_type),
            "method": method,
            "target_digest": target_digest,
            "ttl": ttl,
            "valid_from": _to_optional_utc(valid_from),
            "expires_at": _to_optional_utc(expires_at),
            "successor": _normalize_optional_subject(successor),
        }
        index_key = await get_or_pin_key(self._fetcher, self._pins, self.index, self._index_key)
        result = await self._send_write(
            "publish", parsed, credential, is_listed=list, unless_revoked=unless_revoked, **members
        )
        self.listing = result.listing
        for binding in result.bindings:
            verify_target(msgspec.to_builtins(binding), index_key)
            if (binding.subject, binding.target_url) == (parsed.name, members["target_url"]):
                if list and result.listing is None:
                    raise MalformedRequest(
                        f"{parsed.name} was published but is not listed: {self.index} runs a release of "
                        "firsthop without listings. Ask its operator to upgrade, then publish again",
                        reason=Reason.LISTING_UNSUPPORTED,
                    )
                return binding
        raise Unverifiable(f"{self.index} returned no binding of the published subject and target")

    async def revoke(
        self,
        subject: str,
        *,
        subject_type: str | None = None,
        target_type: str | None = None,
        successor: str | None = None,
        credential: str | None = None,
    ) -> list[Target]:
        """Revoke and return the bindings of `subject`. Only a new publish reverses a revocation.

        Args:
            target_type: Revoke only the binding of this media type.
            successor: The subject that resolvers should use instead.

        Raises:
            NotFound: There is no matching binding or pending claim.
        """
        parsed, successor_name = parse_subject(subject, subject_type), _normalize_optional_subject(successor)
        return await self._submit_write(
            "revoke",
            parsed,
            credential,
            target_type=_normalize_optional_media_type(target_type),
            successor=successor_name,
        )

    async def suspend(
        self,
        subject: str,
        *,
        subject_type: str | None = None,
        target_type: str | None = None,
        credential: str | None = None,
    ) -> list[Target]:
        """Suspend and return the bindings of `subject`, or only that of `target_type`.

        Raises:
            NotFound: There is no matching binding.
            Revoked: The matching bindings are revoked.
        """
        parsed = parse_subject(subject, subject_type)
        return await self._submit_write(
            "suspend", parsed, credential, target_type=_normalize_optional_media_type(target_type)
        )

    async def reactivate(
        self,
        subject: str,
        *,
        subject_type: str | None = None,
        target_type: str | None = None,
        credential: str | None = None,
    ) -> list[Target]:
        """Reactivate and return the bindings of `subject`, or only that of `target_type`.

        Raises:
            NotFound: There is no matching binding.
            Revoked: The matching bindings are revoked.
            Suspended: The operator has suspended `subject`.
        """
        parsed = parse_subject(subject, subject_type)
        return await self._submit_write(
            "reactivate", parsed, credential, target_type=_normalize_optional_media_type(target_type)
        )

    async def renew(
        self, subject: str, *, subject_type: str | None = None, credential: str | None = None
    ) -> list[Target]:
        """Have the evidence checked again, and return the extended bindings of `subject`.

        Raises:
            NotFound: This key has no unrevoked binding of `subject`.
        """
        return await self._submit_write("renew", parse_subject(subject, subject_type), credential)

    async def recheck_proof(self, subject: str) -> RecheckReport:
        """Have the index fetch and apply the proof of the domain or did:web that `subject` belongs to.

        This key need not be in the proof. Keys that the proof no longer lists lose their authorization.
        """
        parsed = parse_subject(subject)
        anchor = (parsed.with_type("agent-name") if parsed.bare else parsed).anchor
        return await self._statement_client.send_statement(RecheckReport, "recheck", anchor)

    async def erase(
        self, subject: str, *, subject_type: str | None = None, credential: str | None = None
    ) -> None:
        """Revoke the bindings of `subject`, and delete its name and history from the index."""
        await self._submit_write("erase", parse_subject(subject, subject_type), credential)

    async def delegate(
        self,
        subject: str,
        to: str,
        expires_at: datetime,
        *,
        subject_type: str | None = None,
        credential: str | None = None,
    ) -> None:
        """Authorize the did:key `to` to publish `subject` until `expires_at`."""
        parsed = parse_subject(subject, subject_type)
        await self._submit_write(
            "delegate", parsed, credential, delegate=to.strip(), expires_at=_to_optional_utc(expires_at)
        )

    async def undelegate(
        self, subject: str, to: str, *, subject_type: str | None = None, credential: str | None = None
    ) -> list[Target]:
        """End the delegation of `subject` to the did:key `to`, and return the bindings that this revokes.

        Raises:
            NotFound: There is no such delegation.
        """
        return await self._submit_write(
            "undelegate", parse_subject(subject, subject_type), credential, delegate=to.strip()
        )

    async def endorse(
        self, subject: str, to: str, *, subject_type: str | None = None, credential: str | None = None
    ) -> None:
        """Declare that the did:key `to` is the same owner of `subject`, so its publish is no change of owner.

        The key still needs evidence of its own.
        """
        await self._submit_write(
            "endorse", parse_subject(subject, subject_type), credential, delegate=to.strip()
        )

    async def get_control(self, subject: str, *, subject_type: str | None = None) -> ControlReport:
        """Return the other keys in the proof that covers `subject`, and other keys' bindings under it.

        The report is empty unless that is a domain's or a did:web's proof, since no other lists keys.
        """
        parsed = parse_subject(subject, subject_type)
        if parsed.bare:
            parsed = await self._type_selector.select_type(parsed, "publish", has_credential=False)
        if parsed.anchor.type != "domain" and not parsed.name.startswith("did:web:"):
            return ControlReport(other_keys=[], bindings=[])
        pages = await self._fetch_pages(ControlReport, "control", parsed.name, parsed.type)
        bindings = [binding for page in pages for binding in page.bindings]
        return msgspec.structs.replace(pages[0], bindings=bindings, after=None)

    async def replace_keys(self, subject: str, *, subject_type: str | None = None) -> ControlReport:
        """Return `get_control(subject)` once the proof lists only this key, so a lost key has no control.

        Raises:
            Unauthorized: The proof lacks this key or lists others. `members["steps"]` has the proof to
                deploy, and `members["otherKeys"]` the keys that it removes.
        """
        try:
            report = await self.get_control(subject, subject_type=subject_type)
        except Unauthorized as error:
            if replacement_steps := error.members.get("replacementSteps"):
                error.members["steps"] = replacement_steps
            raise
        if report.other_keys:
            raise Unauthorized(
                f"the proof still lists {', '.join(report.other_keys)}",
                reason=Reason.EVIDENCE_NEEDED,
                steps=report.replacement_steps,
                **msgspec.to_builtins(report),
            )
        return report

    async def take_over(self, binding: BindingReport, *, credential: str | None = None) -> Target:
        """Publish another key's `binding` with this key. Review its target first: a thief may have set it.

        Raises:
            Unverifiable: The binding has no publisher's statement, or differs from it.
        """
        statement = statements.verify_statement(str(binding.target and binding.target.statement)).statement
        signed_subject = parse_subject(str(statement.subject), statement.subject_type)
        if (signed_subject.name, statement.target_url) != (binding.subject, binding.target_url):
            raise Unverifiable(
                f"the binding of {binding.subject} differs from its statement",
                reason=Reason.STATEMENT_MISMATCH,
            )
        return await self.publish(
            binding.subject,
            binding.target_url,
            str(statement.target_type),
            subject_type=signed_subject.type,
            method=statement.method,
            target_digest=statement.target_digest,
            ttl=statement.ttl,
            valid_from=statement.valid_from,
            expires_at=statement.expires_at,
            successor=statement.successor,
            credential=credential,
        )

    async def create_plan(self, manifest: Manifest, *, prune: bool = False, restore: bool = False) -> Plan:
        """Return the steps that would make this key's bindings match `manifest`. Nothing is written.

        Args:
            prune: Also revoke this key's other bindings under the domains that `manifest` names.
            restore: End the suspension or revocation of an entry, instead of skipping it.

        Raises:
            MalformedRequest: An entry has expired, or its subject type is ambiguous.
        """
        return await fetch_plan(self, manifest, prune=prune, restore=restore)

    async def apply_plan(self, plan: Plan, *, on_step: Callable[[PlanStep], object] | None = None) -> int:
        """Send the writes of `plan` concurrently, and return the number of steps applied.

        Args:
            plan: A recent result of `create_plan`.
            on_step: Called after each applied step.

        Raises:
            Problem: A step failed. The others were applied if possible, but nothing more was pruned.
                `members` has "applied", "missingProofs" and "failures".
        """
        # Pin the key once, before the concurrent writes.
        await get_or_pin_key(self._fetcher, self._pins, self.index, self._index_key)
        return await PlanExecutor(self, plan, on_step).run_plan()

    async def bar(self) -> list[Target]:
        """Bar this compromised key permanently. Revoke and return all that it published or delegated."""
        return await self._submit_write("bar", None, None)

    async def status(self, subject: str | None = None, *, subject_type: str | None = None) -> StatusReport:
        """Return this key's bindings, pending claims and delegations, or only those of `subject`."""
        first, *rest = await self._fetch_pages(StatusReport, "status", subject, subject_type)
        bindings = [binding for page in (first, *rest) for binding in page.bindings]
        return msgspec.structs.replace(first, bindings=bindings, after=None)

    async def history(self, subject: str | None = None, *, subject_type: str | None = None) -> list[Receipt]:
        """Return a receipt for each change, or each change to `subject`, oldest first.

        `Auditor.audit` verifies that the receipts are in the log.
        """
        pages = await self._fetch_pages(HistoryPage, "history", subject, subject_type)
        return [receipt for page in pages for receipt in page.receipts]

    async def _fetch_pages[Page: (StatusReport, HistoryPage, ControlReport)](
        self, page_type: type[Page], action: Action, subject: str | None, subject_type: str | None
    ) -> list[Page]:
        parsed = None if subject is None else parse_subject(subject, subject_type)
        pages = [await self._statement_client.send_statement(page_type, action, parsed)]
        while after := pages[-1].after:
            if after in [page.after for page in pages[:-1]]:
                raise Unverifiable(
                    f"pagination loop: {self.index} returned the cursor after={after!r} twice",
                    reason=Reason.MALFORMED,
                )
            pages.append(await self._statement_client.send_statement(page_type, action, parsed, after=after))
        return pages

    async def _submit_write(
        self, action: Action, subject: Subject | None, credential: str | None, **members: Any
    ) -> list[Target]:
        return (await self._send_write(action, subject, credential, **members)).bindings

    async def _send_write(
        self, action: Action, subject: Subject | None, credential: str | None, **members: Any
    ) -> WriteResult:
        if subject and subject.bare:
            subject = await self._type_selector.select_type(subject, action, has_credential=bool(credential))
        if subject and credential is None and subject.name.startswith("github:"):
            from firsthop.evidence.github import fetch_ambient_token

            credential = await fetch_ambient_token(
                self._fetcher, build_token_audience(self._statement_client.public_url, self.did)
            )
        # Replace lone surrogates, so that the index rejects the credential like any other invalid one.
        credential = credential and credential.strip().encode(errors="replace").decode()
        result = await self._statement_client.send_statement(
            WriteResult, action, subject, credential, **members
        )
        self.receipts[:] = result.receipts
        self._receipt_store.add_receipts(self.index, result.receipts)
        return result


class Publisher(SyncClient[AsyncPublisher]):
    """Synchronous `AsyncPublisher`, with the same arguments and methods."""

    def __init__(
        self,
        index: str,
        key: PrivateKey | Path | str,
        *,
        index_key: str | None = None,
        network: NetworkPolicy = _DEFAULT_NETWORK,
        home: Path | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        super().__init__(
            AsyncPublisher(index, key, index_key=index_key, network=network, home=home, limits=limits)
        )
        self.did, self.receipts = self._client.did, self._client.receipts

    @property
    def listing(self) -> ListingReport | None:
        """The listing status that the latest `publish` returned, or None if that binding is not listed."""
        return self._client.listing

    def close(self) -> None:
        """Save a checkpoint that covers this publisher's writes, and close it as `SyncClient` does."""
        if (client := self._client._statement_client).is_checkpoint_outdated:
            with suppress(RuntimeError):  # another thread closed it
                self._runner.run(client.refresh_checkpoint())
        super().close()

    publish = create_sync_method(AsyncPublisher.publish)
    revoke = create_sync_method(AsyncPublisher.revoke)
    suspend = create_sync_method(AsyncPublisher.suspend)
    reactivate = create_sync_method(AsyncPublisher.reactivate)
    renew = create_sync_method(AsyncPublisher.renew)
    recheck_proof = create_sync_method(AsyncPublisher.recheck_proof)
    erase = create_sync_method(AsyncPublisher.erase)
    delegate = create_sync_method(AsyncPublisher.delegate)
    undelegate = create_sync_method(AsyncPublisher.undelegate)
    endorse = create_sync_method(AsyncPublisher.endorse)
    get_control = create_sync_method(AsyncPublisher.get_control)
    replace_keys = create_sync_method(AsyncPublisher.replace_keys)
    take_over = create_sync_method(AsyncPublisher.take_over)
    create_plan = create_sync_method(AsyncPublisher.create_plan)
    apply_plan = create_sync_method(AsyncPublisher.apply_plan)
    bar = create_sync_method(AsyncPublisher.bar)
    status = create_sync_method(AsyncPublisher.status)
    history = create_sync_method(AsyncPublisher.history)


def _to_optional_utc(time: datetime | None) -> datetime | None:
    return time and to_utc_datetime(time.timestamp())


def _normalize_optional_subject(subject: str | None) -> str | None:
    return subject and str(parse_subject(subject))


def _normalize_optional_media_type(target_type: str | None) -> str | None:
    return target_type and statements.normalize_media_type(target_type)
