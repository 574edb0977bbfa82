"""Stateful property test: no sequence of operations resolves an unauthorized or withdrawn target."""

import itertools
from contextlib import suppress
from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from firsthop.core.errors import Problem
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.limits import DAY, Limits
from firsthop.index.registry.jobs import log_expiries
from tests.support.publishing import CARD, MCP

KEYS, NAMES, TYPES = st.integers(0, 2), st.sampled_from(["a", "b"]), st.sampled_from([CARD, MCP])
DAYS = st.sampled_from([1, 1000])
_domains = itertools.count()


@dataclass
class ExpectedBinding:
    url: str
    publisher: int
    owner: int
    ends_at: float


class RegistryStateMachine(RuleBasedStateMachine):
    """Models the documented rules, independently of the implementation."""

    def __init__(self, registry):
        super().__init__()
        self.registry, self.domain = registry, f"d{next(_domains)}.example"
        self.publishers = [registry.create_publisher() for _ in range(3)]
        self.listed, self.barred = set(), set()
        self.delegations = {}  # (name, delegate): (owner, expiry)
        self.owners = {"a": set(), "b": set()}
        self.live = {}  # (name, type): ExpectedBinding
        self.accepted = []
        self.urls = (f"https://cards.example/{n}" for n in itertools.count())

    def submit_action(self, key, action, name=None, **members):
        token = self.publishers[key].sign_statement(action, name and f"{name}@{self.domain}", **members)
        try:
            self.registry.submit_token(token)
        except Problem:
            return False
        self.accepted.append(token)
        return True

    def is_owner(self, key):
        return key in self.listed - self.barred

    def get_authorizing_owner(self, key, name):
        owner, expiry = self.delegations.get((name, key), (None, 0))
        if self.is_owner(key):
            return key
        return (
            owner
            if key not in self.barred and self.is_owner(owner) and self.registry.clock() < expiry
            else None
        )

    def drop_bindings(self, condition):
        self.live = {
            binding_key: binding
            for binding_key, binding in self.live.items()
            if not condition(binding_key, binding)
        }

    def record_owner(self, name, key):
        remaining_owners = set(filter(self.is_owner, self.owners[name]))
        if not remaining_owners:
            self.drop_bindings(lambda binding_key, _: binding_key[0] == name)
        self.owners[name] = remaining_owners | {key}

    @initialize(days=DAYS)
    def create_initial_bindings(self, days):
        """Start with bindings and a delegation, so that few steps are spent on setup."""
        self.change_proof({0})
        self.publish_binding(0, "a", CARD, 1000)
        self.delegate_subject(0, "b", 1, days)
        self.publish_binding(1, "b", CARD, 1000)

    @rule(keys=st.sets(KEYS, max_size=2))
    def change_proof(self, keys):
        """Add, remove or replace keys in the proof, then run the daily recheck."""
        self.listed = keys
        self.registry.prove_domain(self.domain, *(self.publishers[key] for key in keys))
        self.registry.advance_days_and_recheck(1)

    @rule(key=KEYS, name=NAMES, type=TYPES, days=DAYS)
    def publish_binding(self, key, name, type, days):
        url, ends_at = next(self.urls), int(self.registry.clock() + days * DAY)
        is_accepted = self.submit_action(
            key, "publish", name, target_type=type, target_url=url, expires_at=to_utc_datetime(ends_at)
        )
        owner = self.get_authorizing_owner(key, name)
        if is_accepted:
            assert owner is not None
            self.record_owner(name, owner)
            self.drop_bindings(
                lambda binding_key, binding: binding_key[0] == name and not self.is_owner(binding.owner)
            )
            self.live[name, type] = ExpectedBinding(url, key, owner, ends_at)
        else:
            assert not self.is_owner(key)

    @rule(key=KEYS, name=NAMES, to=KEYS, days=DAYS)
    def delegate_subject(self, key, name, to, days):
        expiry = int(self.registry.clock() + days * DAY)
        is_accepted = self.submit_action(
            key, "delegate", name, delegate=self.publishers[to].did, expires_at=to_utc_datetime(expiry)
        )
        assert is_accepted == (self.is_owner(key) and key != to)
        if is_accepted:
            self.record_owner(name, key)
            self.delegations[name, to] = key, expiry

    @precondition(lambda self: self.delegations)
    @rule(data=st.data())
    def undelegate_subject(self, data):
        name, to = data.draw(st.sampled_from(sorted(self.delegations)))
        if self.submit_action(
            self.delegations[name, to][0], "undelegate", name, delegate=self.publishers[to].did
        ):
            del self.delegations[name, to]
            self.drop_bindings(
                lambda binding_key, binding: (
                    binding_key[0] == name and binding.publisher == to != binding.owner
                )
            )

    @rule(key=KEYS, name=NAMES)
    def revoke_bindings(self, key, name):
        def is_own_binding(binding_key, binding):
            return binding_key[0] == name and key in (binding.publisher, binding.owner)

        is_accepted = self.submit_action(key, "revoke", name)
        assert (
            is_accepted or key in self.barred or not any(is_own_binding(*item) for item in self.live.items())
        )
        if is_accepted:
            self.drop_bindings(is_own_binding)
            if self.is_owner(key):
                self.drop_bindings(lambda binding_key, _: binding_key[0] == name)

    @rule(key=KEYS, name=NAMES, action=st.sampled_from(["renew", "reactivate"]))
    def submit_renewal(self, key, name, action):
        self.submit_action(key, action, name)

    @rule(key=KEYS, name=NAMES)
    def erase_subject(self, key, name):
        if self.submit_action(key, "erase", name):
            assert self.is_owner(key)
            self.drop_bindings(lambda binding_key, _: binding_key[0] == name)
            self.delegations = {
                binding_key: delegation
                for binding_key, delegation in self.delegations.items()
                if binding_key[0] != name
            }

    @precondition(lambda self: self.live and not self.barred)
    @rule(key=KEYS)
    def bar_key(self, key):
        assert self.submit_action(key, "bar")
        self.barred.add(key)
        self.drop_bindings(lambda _, binding: key in (binding.publisher, binding.owner))

    @rule()
    def replay_statements(self):
        for token in reversed(self.accepted):
            with suppress(Problem):
                self.registry.submit_token(token)

    @rule()
    def expire_bindings(self):
        self.registry.advance_days_and_recheck(2)
        self.registry.run(log_expiries(self.registry.index, self.registry.services.writer))

    def is_usable(self, name, binding):
        if not self.is_owner(binding.owner) or self.registry.clock() >= binding.ends_at:
            return False
        owner, expiry = self.delegations.get((name, binding.publisher), (None, 0))
        return binding.publisher == binding.owner or (
            owner == binding.owner and self.registry.clock() < expiry
        )

    @invariant()
    def check_resolved_targets(self):
        for name in ("a", "b"):
            resolved_urls = self.registry.resolve_urls(f"{name}@{self.domain}", "agent-name")
            expected = {
                b.url
                for (bound_name, _), b in self.live.items()
                if bound_name == name and self.is_usable(name, b)
            }
            assert set(resolved_urls if isinstance(resolved_urls, list) else ()) == expected

    def teardown(self):
        # Revoke all bindings, so that later examples do not recheck this domain.
        for key in range(3):
            self.submit_action(key, "bar")


def test_only_authorized_live_targets_resolve(create_registry):
    registry = create_registry(
        limits=Limits(statement_skew=1000 * DAY)
    )  # so that only the counter stops a replay
    run_state_machine_as_test(
        lambda: RegistryStateMachine(registry), settings=settings(max_examples=80, stateful_step_count=30)
    )
