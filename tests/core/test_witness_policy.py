"""tlog-policy files, and the quorum that they require of a checkpoint."""

import pytest

from firsthop.core.errors import ConfigurationError, Unverifiable
from firsthop.core.keys import PrivateKey
from firsthop.core.transparency_log import Checkpoint, format_verifier_key, sign_checkpoint
from firsthop.core.witness_policy import WitnessPolicy
from tests.support.witnesses import Cosigner

NOW, ORIGIN, KEY = 1_800_000_000, "index.example/log", PrivateKey.generate()
NOTE = sign_checkpoint(Checkpoint(ORIGIN, 5, bytes(32)), [KEY])
LOG_KEY = format_verifier_key(ORIGIN, KEY.public)
COSIGNERS = {"a": Cosigner("a.example"), "b": Cosigner("b.example", "ml-dsa"), "c": Cosigner("c.example")}
WITNESS_LINES = "".join(f"witness {name} {item.verifier_key}\n" for name, item in COSIGNERS.items())
POLICY = f"# Both groups\nlog {LOG_KEY}\n{WITNESS_LINES}group ab any a b\ngroup top 2 ab c\nquorum top\n"


def cosign_note(names, timestamp=NOW):
    return NOTE + "".join(COSIGNERS[name].create_line(NOTE, timestamp) for name in names)


@pytest.mark.parametrize("names", ["ac", "bc", "abc"])
def test_nested_quorum_is_met(names):
    assert WitnessPolicy.parse(POLICY).verify_quorum(cosign_note(names), NOW, 60) == dict.fromkeys(names, NOW)


@pytest.mark.parametrize(
    ("note", "cause"),
    [
        (cosign_note("ab"), "c has not cosigned"),
        (cosign_note("cc"), "a has not cosigned"),
        (cosign_note("ac", NOW - 61), "too long ago"),
        (cosign_note("ac", NOW + 3600), "invalid time"),
        (cosign_note("ac", 0), "invalid time"),
    ],
    ids=["missing", "duplicate", "old", "future", "zero"],
)
def test_unmet_quorum_names_the_cause(note, cause):
    with pytest.raises(Unverifiable, match=cause) as error:
        WitnessPolicy.parse(POLICY).verify_quorum(note, NOW, 60)
    assert error.value.reason == "no-quorum"


@pytest.mark.parametrize("name", ["a", "b"])
def test_cosignature_of_other_checkpoint_is_rejected(name):
    with pytest.raises(Unverifiable, match=f"{name}.example is invalid"):
        WitnessPolicy.parse(POLICY).verify_quorum(cosign_note(name).replace("\n5\n", "\n6\n"), NOW, 60)


def test_log_signature_must_be_by_listed_key():
    policy = WitnessPolicy.parse(POLICY)
    assert policy.verify_log_signature(NOTE).size == 5
    with pytest.raises(Unverifiable, match="no `log`"):
        policy.verify_log_signature(
            sign_checkpoint(Checkpoint(ORIGIN, 5, bytes(32)), [PrivateKey.generate()])
        )


def test_crlf_tabs_and_indentation_do_not_change_policy():
    assert WitnessPolicy.parse(POLICY.replace(" ", " \t").replace("\n", " \r\n ")) == WitnessPolicy.parse(
        POLICY
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no `quorum` line"),
        ("quorum none\nquorum none", "line 5 .* already a `quorum`"),
        ("quorum later\ngroup later any a", "not defined on an earlier line"),
        ("group g 3 a b", "from 1 to 2"),
        ("group g 0 a b", "from 1 to 2"),
        ("group g 2 a a", "member twice"),
        ("group a any b", "already defined"),
        ("group none any b", "already defined"),
        (f"witness d {COSIGNERS['a'].verifier_key}", "already listed as a witness"),
        (f"witness d {LOG_KEY}", "expected a 0x04 or 0x06 key"),
        (f"log other{LOG_KEY}", "id that does not match"),
        ("log key", "NAME\\+ID\\+BASE64"),
        ("witnesses a", "expected `log"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_policy_names_the_cause(text, cause):
    with pytest.raises(ConfigurationError, match=cause):
        WitnessPolicy.parse(WITNESS_LINES + text)
