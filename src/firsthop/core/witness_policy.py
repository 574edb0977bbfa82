"""Parses a C2SP tlog-policy file, and enforces its logs and its witness quorum on a checkpoint."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from firsthop.core import transparency_log
from firsthop.core.cosignatures import (
    LOG_KEY_TYPES,
    WITNESS_KEY_TYPES,
    VerifierKey,
    parse_verifier_key,
    verify_cosignature,
)
from firsthop.core.errors import ConfigurationError, Reason, Unverifiable
from firsthop.core.formatting import format_time, format_truncated_repr
from firsthop.core.keys import PublicKey

_NO_QUORUM = "none"
_MAX_CLOCK_SKEW_SECONDS = 300
_MAX_LINES = 10_000


class Witness(NamedTuple):
    """A witness's key, and its URL prefix if that is known."""

    key: VerifierKey
    url: str | None


@dataclass
class WitnessPolicy:
    """The logs and witnesses that an auditor trusts. Create one with `parse`."""

    logs: list[VerifierKey] = field(default_factory=list)
    witnesses: dict[str, Witness] = field(default_factory=dict)
    groups: dict[str, tuple[int, list[str]]] = field(default_factory=dict)
    """Each group's threshold and members. A member is defined before its group."""
    quorum: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse the content of a tlog-policy file.

        Raises:
            ConfigurationError: `text` is invalid. The message names the line.
        """
        policy, lines = cls(), re.split("\r?\n", text)
        if len(lines) > _MAX_LINES:
            raise ConfigurationError(f"the policy has more than {_MAX_LINES:,} lines")
        for line_number, line in enumerate(lines, 1):
            if (items := re.findall("[^ \t]+", line)) and not items[0].startswith("#"):
                try:
                    policy._add_line(items)
                except ConfigurationError as error:
                    raise ConfigurationError(f"line {line_number} of the policy: {error.detail}") from None
        if policy.quorum is None:
            raise ConfigurationError("the policy has no `quorum` line")
        return policy

    @property
    def requires_witnesses(self) -> bool:
        """False if the policy's quorum is `none`."""
        return self.quorum != _NO_QUORUM

    def verify_log_signature(self, note: str) -> transparency_log.Checkpoint:
        """Return the checkpoint in `note`. Raise Unverifiable unless one of the policy's logs signed it."""
        checkpoint = transparency_log.parse_unverified_checkpoint(note)
        _, signatures = transparency_log.parse_note(note)
        signers = {(name, data[:4]) for name, data in signatures}
        for key in self.logs:
            if key.name == checkpoint.origin and (key.name, key.key_id) in signers:
                return transparency_log.verify_checkpoint(note, PublicKey(key.raw))
        raise Unverifiable(
            f"no `log` of the policy signed this checkpoint of {format_truncated_repr(checkpoint.origin)}",
            reason=Reason.KEY_CHANGED,
        )

    def verify_quorum(self, note: str, now: float, max_age: float) -> dict[str, int]:
        """Return the Unix time of each cosignature on `note` that is at most `max_age` seconds old.

        Raises:
            Unverifiable: A cosignature is invalid, or these do not form a quorum (reason "no-quorum").
        """
        timestamps, findings = {}, []
        for name, witness in self.witnesses.items():
            cosignature = verify_cosignature(note, witness.key)
            if cosignature is None:
                findings.append(f"{name} has not cosigned")
            elif not 0 < cosignature.timestamp <= now + _MAX_CLOCK_SKEW_SECONDS:
                findings.append(f"{name} cosigned with the invalid time {cosignature.timestamp}")
            elif now - cosignature.timestamp > max_age:
                findings.append(f"{name} cosigned too long ago, at {format_time(cosignature.timestamp)}")
            else:
                timestamps[name] = cosignature.timestamp
        satisfied = {_NO_QUORUM, *timestamps}
        for name, (threshold, members) in self.groups.items():
            if len(satisfied.intersection(members)) >= threshold:
                satisfied.add(name)
        if self.quorum not in satisfied:
            raise Unverifiable(
                f"the quorum {self.quorum} is not met: {'; '.join(findings)}", reason=Reason.NO_QUORUM
            )
        return timestamps

    def _add_line(self, items: list[str]) -> None:
        match items:
            case ["log", text] | ["log", text, _]:
                key = parse_verifier_key(text, LOG_KEY_TYPES)
                if any(other.raw == key.raw for other in self.logs):
                    raise ConfigurationError("this public key is already listed as a log")
                self.logs.append(key)
            case ["witness", name, text, *url] if len(url) <= 1:
                self._require_new_name(name)
                key = parse_verifier_key(text, WITNESS_KEY_TYPES)
                if any(other.key.raw == key.raw for other in self.witnesses.values()):
                    raise ConfigurationError("this public key is already listed as a witness")
                self.witnesses[name] = Witness(key, url[0] if url else None)
            case ["group", name, threshold, *members] if members:
                self._require_new_name(name)
                self._require_defined(members)
                if len(set(members)) < len(members):
                    raise ConfigurationError(f"the group {name} lists a member twice")
                self.groups[name] = _parse_threshold(threshold, len(members)), members
            case ["quorum", name]:
                if self.quorum is not None:
                    raise ConfigurationError("there is already a `quorum` line")
                self._require_defined([] if name == _NO_QUORUM else [name])
                self.quorum = name
            case _:
                raise ConfigurationError(
                    "expected `log VKEY [URL]`, `witness NAME VKEY [URL]`, `group NAME THRESHOLD MEMBER...` "
                    f"or `quorum NAME`, and found {format_truncated_repr(' '.join(items))}"
                )

    def _require_new_name(self, name: str) -> None:
        if name == _NO_QUORUM or name in self.witnesses or name in self.groups:
            raise ConfigurationError(f"the name {format_truncated_repr(name)} is already defined")

    def _require_defined(self, names: list[str]) -> None:
        for name in names:
            if name not in self.witnesses and name not in self.groups:
                raise ConfigurationError(f"{format_truncated_repr(name)} is not defined on an earlier line")


def _parse_threshold(text: str, member_count: int) -> int:
    thresholds = {"any": 1, "all": member_count} | {str(count): count for count in range(1, member_count + 1)}
    if text not in thresholds:
        raise ConfigurationError(
            f"the threshold {format_truncated_repr(text)} is not any, all or from 1 to {member_count}"
        )
    return thresholds[text]
