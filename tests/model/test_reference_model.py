"""Stateful property test of real clients and a real index against the reference model.

The invariants:
1. No default client returns a target two seconds after its withdrawal was acknowledged.
2. No acknowledged write is lost, except by `restore --accept-loss`.
3. A key with no current proof can revoke or suspend its own bindings and bar itself, and nothing else.

FIRSTHOP_TESTS_MODEL_SECONDS=600 runs new random examples for that long, instead of the seeded ones.
"""

import copy
import json
import os
import time
from contextlib import suppress

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from firsthop import NotFound, Problem, RateLimited, Revoked, Stale, Suspended, Unavailable, Unverifiable
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.limits import DAY, HOUR
from firsthop.core.subjects import parse_subject
from firsthop.core.targets import ResolveRequest
from firsthop.index import backup
from firsthop.index.registry.attestation import Attestation
from tests.support.reference_model import Refusal, SubjectModel
from tests.support.registry_simulator import CARD, MCP
from tests.support.simulated_deployment import AGENT_NAME, DIRECT_URL, DOMAIN, TARGET_TYPES

KEY_NAMES = ("owner", "co-owner", "delegate", "new owner", "unproved")
KEYS = st.sampled_from(KEY_NAMES)
PROOFS = st.sampled_from(
    [{"new owner"}, {"owner"}, {"co-owner"}, {"owner", "co-owner"}, {"owner", "new owner"}, set()]
)
URLS, TYPE_FILTERS = st.sampled_from(list(TARGET_TYPES)), st.sampled_from([None, CARD, MCP])
LIFETIMES = st.sampled_from([300 * DAY, DAY])
RATE_LIMITED = st.sampled_from([False, False, True])
EXPIRY_MARGIN_SECONDS = 400
"""Just before an expiry, the result depends on whether the clock has been set back."""


def get_live_states(model):
    return {(binding.url, bool(binding.suspended_by)) for binding in model.list_live_bindings()}


class ResolutionStateMachine(RuleBasedStateMachine):
    def __init__(self, create_deployment):
        super().__init__()
        self.create_deployment, self.deployment = create_deployment, None
        self.model, self.proof = SubjectModel(), set()
        self.possible_proofs = []
        """The proofs of which the index may hold one. It does not see a change until it fetches the proof."""
        self.has_lost_revisions = False

    @initialize(subject=st.sampled_from([DOMAIN, AGENT_NAME]), key=st.sampled_from(["owner", "delegate"]))
    def create_initial_state(self, subject, key):
        self.deployment = deployment = self.create_deployment(subject)
        self.clock = deployment.clock
        self.subject_type = "domain" if subject == DOMAIN else "agent-name"
        self.subject = parse_subject(subject, self.subject_type)
        self.default_resolver = deployment.create_resolver("default")
        self.pointer_resolver = deployment.create_resolver("pointer")
        self.infrequent_resolver = deployment.create_resolver("infrequent")
        self.change_proof({"owner", "co-owner"}, is_rechecked=False)
        self.delegate_subject("owner", "delegate", 300 * DAY)
        self.publish_binding(key, DIRECT_URL, 300 * DAY)
        self.create_backup()

    def teardown(self):
        if self.deployment:
            self.deployment.close()

    def compare_action(self, apply_to_model, apply_to_index, is_rate_limited=False):
        """Assert that the index refuses what the model refuses, and accepts what changes the model."""
        expected_model = copy.deepcopy(self.model)
        try:
            apply_to_model(expected_model)
        except Refusal:
            with pytest.raises(Problem) as error_info:
                apply_to_index()
            assert error_info.value.status < 500, error_info.value
            return False
        try:
            apply_to_index()
        except Problem as error:
            is_withdrawal = get_live_states(expected_model) != get_live_states(self.model)
            may_be_limited = is_rate_limited and isinstance(error, RateLimited) and not is_withdrawal
            if error.status >= 500 or not (may_be_limited or expected_model == self.model):
                raise
            return False
        self.model = expected_model
        return True

    def submit_statement(self, key, action, apply_to_model, *arguments, is_rate_limited=False, **options):
        if is_rate_limited:
            self.deployment.exhaust_rate_limit("/statements", {})
        method = getattr(self.deployment.get_publisher(key), action)
        if action != "bar":
            arguments, options["subject_type"] = (self.subject.name, *arguments), self.subject_type

        def apply_to_index():
            if method(*arguments, **options) == [] and action == "revoke":
                raise NotFound("the revocation deleted only a pending claim, which the model omits")

        return self.compare_action(apply_to_model, apply_to_index, is_rate_limited)

    def run_operator_action(self, action, apply_to_model, *arguments):
        server = self.deployment.server
        method = getattr(server.services.operator, action)
        self.compare_action(apply_to_model, lambda: server.run_coroutine(method(*arguments)))

    def get_did(self, key):
        return self.deployment.get_publisher(key).did

    @rule(key=KEYS, url=URLS, lifetime=LIFETIMES)
    def publish_binding(self, key, url, lifetime):
        now, target_type = self.clock(), TARGET_TYPES[url]
        if self.submit_statement(
            key,
            "publish",
            lambda model: model.publish_binding(key, self.proof, now, url, target_type, now + lifetime),
            url,
            target_type,
            expires_at=to_utc_datetime(now + lifetime),
        ):
            self.possible_proofs = [self.proof]

    @precondition(lambda self: self.proof)
    @rule(data=st.data(), url=URLS, endorser=st.none() | KEYS)
    def publish_as_listed_key(self, data, url, endorser):
        key = data.draw(st.sampled_from(sorted(self.proof)))
        can_publish = self.model.is_owner(key, self.proof) and self.model.operator_suspended_urls is None
        if can_publish and endorser not in (None, key):
            self.submit_statement(
                endorser,
                "endorse",
                lambda model: model.endorse_key(endorser, self.proof, key),
                self.get_did(key),
            )
        self.publish_binding(key, url, 300 * DAY)

    @rule(key=KEYS, target_type=TYPE_FILTERS, has_successor=st.booleans(), is_rate_limited=RATE_LIMITED)
    def revoke_bindings(self, key, target_type, has_successor, is_rate_limited):
        self.submit_statement(
            key,
            "revoke",
            lambda model: model.revoke_bindings(key, self.proof, target_type, has_successor),
            target_type=target_type,
            successor="next.example" if has_successor else None,
            is_rate_limited=is_rate_limited,
        )

    @rule(key=KEYS, target_type=TYPE_FILTERS, is_rate_limited=RATE_LIMITED)
    def suspend_bindings(self, key, target_type, is_rate_limited):
        self.submit_statement(
            key,
            "suspend",
            lambda model: model.suspend_bindings(key, self.proof, target_type),
            target_type=target_type,
            is_rate_limited=is_rate_limited,
        )

    @rule(key=KEYS, target_type=TYPE_FILTERS)
    def reactivate_bindings(self, key, target_type):
        self.submit_statement(
            key,
            "reactivate",
            lambda model: model.reactivate_bindings(key, self.proof, self.clock(), target_type),
            target_type=target_type,
        )

    @rule(key=KEYS)
    def renew_bindings(self, key):
        self.submit_statement(key, "renew", lambda model: model.renew_bindings(key, self.proof, self.clock()))

    @rule(key=KEYS)
    def erase_subject(self, key):
        self.submit_statement(key, "erase", lambda model: model.erase_as_owner(key, self.proof))

    @rule(key=KEYS, delegate=st.sampled_from(["delegate", "owner"]), lifetime=LIFETIMES)
    def delegate_subject(self, key, delegate, lifetime):
        expires_at = self.clock() + lifetime
        self.submit_statement(
            key,
            "delegate",
            lambda model: model.delegate_subject(key, self.proof, delegate, expires_at),
            self.get_did(delegate),
            to_utc_datetime(expires_at),
        )

    @rule(key=KEYS)
    def undelegate_subject(self, key):
        self.submit_statement(
            key,
            "undelegate",
            lambda model: model.undelegate_subject(key, self.proof, "delegate"),
            self.get_did("delegate"),
        )

    @precondition(lambda self: len(self.model.barred_keys) < 2)
    @rule(key=KEYS, by_operator=st.booleans(), is_rate_limited=RATE_LIMITED)
    def bar_key(self, key, by_operator, is_rate_limited):
        if by_operator:
            self.run_operator_action("bar_key", lambda model: model.bar_key(key), self.get_did(key))
        else:
            self.submit_statement(
                key, "bar", lambda model: model.bar_key(key), is_rate_limited=is_rate_limited
            )

    @rule(action=st.sampled_from(["suspend", "reinstate", "revoke", "erase"]), target_type=TYPE_FILTERS)
    def change_as_operator(self, action, target_type):
        name, apply_to_model, *arguments = {
            "suspend": ("suspend_subject", SubjectModel.suspend_as_operator, "abuse"),
            "reinstate": ("reinstate_subject", SubjectModel.reinstate_as_operator),
            "revoke": ("revoke_bindings", lambda model: model.revoke_as_operator(target_type), target_type),
            "erase": ("erase_subject", SubjectModel.erase_subject),
        }[action]
        self.run_operator_action(name, apply_to_model, self.subject, *arguments)

    @rule(url=URLS)
    def attest_binding(self, url):
        row = Attestation(self.subject, TARGET_TYPES[url], url)
        self.run_operator_action(
            "attest_binding", lambda model: model.attest_binding(url, row.target_type), row
        )

    @rule(url=URLS)
    def import_binding(self, url):
        """An import may skip any row, so the model only verifies the rows that it adds."""
        counts = self.deployment.import_bindings(
            [(self.subject.name, self.subject_type, TARGET_TYPES[url], url)]
        )
        if counts["added"] or counts["updated"]:
            self.model.import_binding(url, TARGET_TYPES[url])

    @rule(proof=PROOFS, is_rechecked=st.booleans())
    def change_proof(self, proof, is_rechecked):
        self.proof = proof
        self.possible_proofs.append(proof)
        self.deployment.publish_proof(proof)
        if is_rechecked:
            self.deployment.get_publisher("unproved").recheck_proof(DOMAIN)
            self.possible_proofs = [proof]

    @rule(seconds=st.sampled_from([-5, -HOUR, 25 * HOUR, 8 * DAY]))
    def step_clock(self, seconds):
        self.clock.advance(seconds)
        self.deployment.run_jobs()

    @rule()
    def restart_index_after_outage(self):
        with self.deployment.simulate_outage():
            self.check_no_withdrawn_target()

    @rule(path=st.sampled_from(["/resolve", "/revocation-check"]))
    def resolve_while_rate_limited(self, path):
        self.deployment.exhaust_rate_limit(path, {"identity": "absent.example"})
        self.check_no_withdrawn_target()
        self.deployment.reset_rate_limits()

    @rule(keeps_home=st.booleans())
    def restart_client(self, keeps_home):
        self.default_resolver.close()
        home_name = "default" if keeps_home else os.urandom(8).hex()
        self.default_resolver = self.deployment.create_resolver(home_name)

    @rule()
    def resolve_infrequently(self):
        """This client's cache outlives several changes."""
        assert self.resolve_url(self.infrequent_resolver) not in self.model.get_withdrawn_urls()
        self.deployment.reset_rate_limits()

    @rule()
    def create_backup(self):
        self.backup = self.deployment.create_backup(), copy.deepcopy(self.model), list(self.possible_proofs)

    @rule(mode=st.sampled_from(["replay", "checkpoint", "snapshot", "accept-loss"]))
    def restore_backup(self, mode):
        deployment, (backup_directory, backup_model, backup_proofs) = self.deployment, self.backup
        with deployment.index.db.read() as connection:
            checkpoint = deployment.server.services.checkpoint_signer.get_checkpoint(connection).decode()
        deployment.get_publisher("unproved").status()  # saves the same checkpoint
        old_location = deployment.restore_backup(backup_directory)
        self.check_no_withdrawn_target()
        if mode == "accept-loss":
            backup.complete_recovery(deployment.index, accept_loss=True)
            self.model = backup_model
        elif mode == "checkpoint":
            with suppress(Stale):
                backup.complete_recovery(deployment.index, checkpoint)
        elif mode == "snapshot":  # It is in service until a publisher presents a later checkpoint.
            backup.complete_recovery(deployment.index)
            with suppress(Unavailable):
                deployment.get_publisher("unproved").status()
        if deployment.index.identity.recovery_pending:
            self.check_no_withdrawn_target()
            backup.replay_copy(deployment.index, old_location, lambda _: None)
        else:
            self.possible_proofs += backup_proofs
            self.has_lost_revisions = True  # A recheck's revision is not logged, so any restore may lack it.
        deployment.run_jobs()
        self.create_backup()

    def resolve_url(self, resolver, **options):
        """Return the resolved URL, or the Problem."""
        try:
            return resolver.resolve(
                self.subject.name, subject_type=self.subject_type, **options
            ).target.target_url
        except Problem as error:
            return error

    def check_no_withdrawn_target(self):
        """Return the results of the default and the pointer resolver, two seconds after the last step."""
        self.clock.advance(2)
        results = [
            self.resolve_url(self.default_resolver),
            self.resolve_url(self.pointer_resolver, fetch=False),
        ]
        assert not self.model.get_withdrawn_urls().intersection(results)
        return results

    @invariant()
    def check_results_match_model(self):
        expiring = [*self.model.bindings.values(), *self.model.delegations.values()]
        while any(-2 < item.expires_at - self.clock() < EXPIRY_MARGIN_SECONDS for item in expiring):
            self.clock.advance(EXPIRY_MARGIN_SECONDS)
        results = self.check_no_withdrawn_target()
        url_sets = [self.model.get_active_urls(proof, self.clock()) for proof in self.possible_proofs]
        required_urls, allowed_urls = set.intersection(*url_sets), set.union(*url_sets)
        assert required_urls <= self.list_stored_urls() <= allowed_urls
        for result in results:
            if not isinstance(result, Problem):
                assert result in {DIRECT_URL, *allowed_urls}
            elif not self.has_lost_revisions:  # Otherwise a client may report a rollback.
                assert DIRECT_URL not in required_urls, result
        self.deployment.reset_rate_limits()

    def list_stored_urls(self):
        """Return the URLs in the index's response to a lookup."""
        server = self.deployment.server
        with suppress(NotFound, Revoked, Stale, Suspended, Unverifiable):
            request = ResolveRequest(self.subject.name, self.subject_type)
            entries = server.run_coroutine(server.services.lookup.get_entries(request))
            return {json.loads(entry)["data"]["targetUrl"] for entry in entries}
        return set()


def test_clients_and_index_follow_the_model(create_deployment, subtests):
    duration_seconds = float(os.environ.get("FIRSTHOP_TESTS_MODEL_SECONDS", 0))
    deadline = time.monotonic() + duration_seconds
    # Shrinking would replay a failure hundreds of times, at a second or two each.
    options = settings(
        max_examples=12, stateful_step_count=30, derandomize=not duration_seconds, phases=[Phase.generate]
    )
    while True:
        with subtests.test():
            run_state_machine_as_test(lambda: ResolutionStateMachine(create_deployment), settings=options)
        if time.monotonic() > deadline:
            break
