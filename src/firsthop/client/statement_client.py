"""Signs statements and posts them to one index."""

import math
import time
from contextlib import suppress
from typing import Any

import msgspec

from firsthop.client.checkpoints import CheckpointStore
from firsthop.core import errors
from firsthop.core.checkpoint_header import CHECKPOINT_HEADER, decode_checkpoints, encode_checkpoints
from firsthop.core.errors import Problem, Reason, Unavailable, Unverifiable
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.keys import PrivateKey
from firsthop.core.limits import Limits
from firsthop.core.listings import sign_listing_statement
from firsthop.core.statements import Action, Statement, Submission, sign_statement, validate_statement
from firsthop.core.subjects import Subject
from firsthop.core.urls import is_loopback, normalize_index_url, parse_origin
from firsthop.net.http import Fetcher

_MAX_ATTEMPTS = 3
_CHECKPOINT_INTERVAL_SECONDS = 1
_CHECKPOINT_TIMEOUT_SECONDS = 1


class _SequenceRejection(msgspec.Struct):
    sequence: int


class _IndexUrlRejection(msgspec.Struct, rename="camel"):
    index_url: str


class StatementClient:
    """Signs statements with `key`, and posts them to `index` through `fetcher`.

    A request presents the notes in `checkpoints`, and its response has a new one. That costs the index a
    signature, so publishes do it at most once a second.
    """

    def __init__(
        self, index: str, key: PrivateKey, fetcher: Fetcher, limits: Limits, checkpoints: CheckpointStore
    ) -> None:
        self.index = self.public_url = index
        self._key, self._fetcher, self._limits = key, fetcher, limits
        self._sequence = 0
        self._checkpoints, self._checkpoint_received_at = checkpoints, -math.inf
        self.is_checkpoint_outdated = False

    async def send_statement[T](
        self,
        result_type: type[T],
        action: Action,
        subject: Subject | None,
        credential: str | None = None,
        *,
        is_listed: bool | None = None,
        unless_revoked: bool = False,
        **members: Any,
    ) -> T:
        """Post a statement with the extra `members`, and decode the response as `result_type`.

        Unless `is_listed` is None, a listing statement with that choice accompanies it.
        Retry if the index requires a higher sequence or has a different public URL. Raise the index's
        Problem, Unavailable if the request fails, and Unverifiable if the response is malformed.
        """
        for _ in range(_MAX_ATTEMPTS):
            token = self._create_signed_statement(action, subject, members)
            listing = None if is_listed is None else sign_listing_statement(self._key, token, is_listed)
            try:
                return await self._post_submission(
                    result_type, action, Submission(token, credential, listing, unless_revoked)
                )
            except Problem as problem:
                if not self._prepare_retry(problem):
                    raise
        raise Unavailable(
            f"{self.index} rejected the sequence {_MAX_ATTEMPTS} times; "
            "check whether another process is writing with this key"
        )

    async def refresh_checkpoint(self) -> None:
        """Save a checkpoint that covers all publishes, if the saved one does not. Failures are ignored."""
        if not self.is_checkpoint_outdated:
            return
        self.is_checkpoint_outdated = False
        with suppress(Problem, UnicodeDecodeError):
            response = await self._fetcher.request(
                self.index + "/log/checkpoint",
                max_bytes=self._limits.request_bytes,
                timeout_seconds=_CHECKPOINT_TIMEOUT_SECONDS,
                trusted_origin=self.index,
            )
            # Nothing was presented, so this replaces only a checkpoint of a smaller size.
            self._checkpoints.save_note(response.body.decode(), ())

    def _create_signed_statement(
        self, action: Action, subject: Subject | None, members: dict[str, Any]
    ) -> str:
        now = time.time()
        # A millisecond timestamp increases without stored state, so a key works from any machine.
        self._sequence = max(self._sequence + 1, int(now * 1000))
        statement = Statement(
            action=action,
            index=self.public_url,
            issued_at=to_utc_datetime(now),
            sequence=self._sequence,
            subject=subject.name if subject else None,
            subject_type=subject.type if subject and not subject.bare else None,
            **members,
        )
        validate_statement(statement)
        return sign_statement(self._key, statement)

    def _prepare_retry(self, problem: Problem) -> bool:
        if problem.reason == Reason.SEQUENCE and (last := problem.parse_members(_SequenceRejection)):
            self._sequence = max(self._sequence, last.sequence)
            return True
        # Accept indexUrl only from loopback: a remote host could relay the statement to that index.
        if (
            problem.reason == Reason.OTHER_INDEX
            and (rejection := problem.parse_members(_IndexUrlRejection))
            and is_loopback(parse_origin(self.index)[1])
        ):
            self.public_url = normalize_index_url(rejection.index_url)
            return True
        return False

    async def _post_submission[T](self, result_type: type[T], action: Action, submission: Submission) -> T:
        limits, url = self._limits, self.index + "/statements"
        headers, notes = {"Content-Type": "application/json"}, []
        if (
            action == "publish"
            and time.monotonic() - self._checkpoint_received_at < _CHECKPOINT_INTERVAL_SECONDS
        ):
            self.is_checkpoint_outdated = True
        else:
            notes = self._checkpoints.list_notes()
            headers[CHECKPOINT_HEADER] = encode_checkpoints(notes)
        response = await self._fetcher.request(
            url,
            method="POST",
            headers=headers,
            body=msgspec.json.encode(submission),
            max_bytes=limits.report_bytes,
            timeout_seconds=limits.statement_seconds,
            trusted_origin=self.index,
        )
        if response.status != 200:
            problem = errors.parse_problem_body(response.body, response.status)
            if problem is None or problem.reason == Reason.NO_SUCH_PATH:
                raise Unavailable(f"{url} answered {response.status}: it is not a statement endpoint")
            raise problem
        for note in decode_checkpoints(response.headers.get(CHECKPOINT_HEADER, "none")):
            self._checkpoint_received_at = time.monotonic()
            self._checkpoints.save_note(note, notes)
        try:
            return msgspec.json.decode(response.body, type=result_type)
        except (ValueError, RecursionError) as error:
            raise Unverifiable(
                f"{url} returned a malformed response: {error}", reason=Reason.MALFORMED
            ) from None
