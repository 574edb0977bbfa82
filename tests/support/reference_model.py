"""A reference model of one subject, as docs/states.md and docs/publishing.md specify it.

It imports nothing from firsthop. An action raises Refusal, or changes the model. `proof` is the set of keys
that the domain's proof lists, and `now` is the index's time.
"""

from dataclasses import dataclass, field

OWNER, DELEGATE, OPERATOR = "owner", "delegate", "operator"


class Refusal(Exception):
    """The index must refuse the action."""


@dataclass
class Binding:
    url: str
    target_type: str
    publisher: str
    owner: str
    expires_at: float
    suspended_by: str | None = None
    is_revoked: bool = False


@dataclass(frozen=True)
class Delegation:
    owner: str
    expires_at: float


def require(condition, reason):
    if not condition:
        raise Refusal(reason)


@dataclass
class SubjectModel:
    bindings: dict = field(default_factory=dict)
    """By target type."""
    delegations: dict = field(default_factory=dict)
    """By delegate."""
    owners: set = field(default_factory=set)
    barred_keys: set = field(default_factory=set)
    revoked_urls: set = field(default_factory=set)
    suspended_urls: dict = field(default_factory=dict)
    """The target type of each URL."""
    operator_suspended_urls: set | None = None
    """None unless the operator has suspended the subject."""

    def get_withdrawn_urls(self):
        """Return the URLs that no path may resolve to."""
        return {*self.revoked_urls, *self.suspended_urls, *(self.operator_suspended_urls or ())}

    def get_active_urls(self, proof, now):
        """Return the URLs that a lookup returns once the index has read `proof`."""
        return {
            binding.url
            for binding in self.list_live_bindings()
            if not binding.suspended_by
            and self.operator_suspended_urls is None
            and now < binding.expires_at
            and self._is_authorized(binding, proof, now)
        }

    def list_live_bindings(self, target_type=None):
        return [
            binding
            for binding in self.bindings.values()
            if not binding.is_revoked and target_type in (None, binding.target_type)
        ]

    def is_owner(self, key, proof):
        return key in proof - self.barred_keys

    def publish_binding(self, key, proof, now, url, target_type, expires_at):
        owner = self._get_authorizing_owner(key, proof, now)
        require(self.operator_suspended_urls is None, "suspended by the operator")
        self._record_owner(owner, proof)
        binding = Binding(url, target_type, key, owner, expires_at)
        previous = self.bindings.get(target_type)
        if previous and not previous.is_revoked:
            binding.suspended_by = previous.suspended_by
        elif key != owner and any(
            other.suspended_by == OWNER and (other is previous or other.publisher == key)
            for other in self.bindings.values()
        ):
            binding.suspended_by = OWNER
        self.bindings = {name: other for name, other in self.bindings.items() if other.owner in self.owners}
        self._add_binding(binding)

    def endorse_key(self, key, proof, new_key):
        require(self.is_owner(key, proof) and key in self.owners, "not an owner")
        self.owners.add(new_key)

    def revoke_bindings(self, key, proof, target_type, has_successor):
        require(not has_successor or self.is_owner(key, proof), "only an owner names a successor")
        for binding in self._select_bindings(key, proof, target_type):
            self._revoke_binding(binding, _get_role(key, binding))

    def suspend_bindings(self, key, proof, target_type):
        for binding in self._select_bindings(key, proof, target_type):
            if not binding.is_revoked:
                binding.suspended_by = OWNER if binding.suspended_by == OWNER else _get_role(key, binding)
                self.suspended_urls[binding.url] = binding.target_type

    def reactivate_bindings(self, key, proof, now, target_type):
        is_delegate = self._get_authorizing_owner(key, proof, now) != key
        require(self.operator_suspended_urls is None, "suspended by the operator")
        bindings = self.list_live_bindings(target_type)
        if is_delegate:
            bindings = [binding for binding in bindings if binding.publisher == key]
            require(all(binding.suspended_by != OWNER for binding in bindings), "suspended by an owner")
        require(bindings, "no live binding")
        for binding in bindings:
            binding.suspended_by = None
            self._end_suspension(binding.target_type)

    def renew_bindings(self, key, proof, now):
        self._get_authorizing_owner(key, proof, now)

    def delegate_subject(self, key, proof, delegate, expires_at):
        require(self.is_owner(key, proof) and key != delegate, "not an owner, or its own delegate")
        self._record_owner(key, proof)
        self.delegations[delegate] = Delegation(key, expires_at)

    def undelegate_subject(self, key, proof, delegate):
        require(delegate in self.delegations and key not in self.barred_keys, "no delegation, or barred")
        require(key in {delegate, self.delegations[delegate].owner, *proof}, "neither a party nor an owner")
        self._end_delegation(delegate)

    def bar_key(self, key):
        self.barred_keys.add(key)
        for binding in self.list_live_bindings():
            if key in (binding.publisher, binding.owner):
                self._revoke_binding(binding, OPERATOR)
        for delegate, delegation in list(self.delegations.items()):
            if key in (delegate, delegation.owner):
                self._end_delegation(delegate)

    def erase_as_owner(self, key, proof):
        require(self.is_owner(key, proof), "not an owner")
        self.erase_subject()

    def erase_subject(self):
        self.bindings, self.delegations = {}, {}

    def revoke_as_operator(self, target_type):
        for binding in self.list_live_bindings(target_type):
            self._revoke_binding(binding, OPERATOR)

    def suspend_as_operator(self):
        require(self.bindings or self.operator_suspended_urls is not None, "no binding")
        urls = {binding.url for binding in self.list_live_bindings()}
        self.operator_suspended_urls = urls | (self.operator_suspended_urls or set())

    def reinstate_as_operator(self):
        require(self.operator_suspended_urls is not None, "not suspended")
        self.operator_suspended_urls = None

    def attest_binding(self, url, target_type):
        require(all(binding.owner == OPERATOR for binding in self.list_live_bindings()), "proved by an owner")
        previous = self.bindings.get(target_type)
        if previous is None or previous.is_revoked or previous.url != url:
            suspended_by = previous and previous.suspended_by
            self._add_binding(Binding(url, target_type, OPERATOR, OPERATOR, float("inf"), suspended_by))

    def import_binding(self, url, target_type):
        require(url not in self.revoked_urls and url not in self.suspended_urls, "withdrawn")
        self.attest_binding(url, target_type)

    def _get_authorizing_owner(self, key, proof, now):
        if self.is_owner(key, proof):
            return key
        delegation = self.delegations.get(key)
        require(delegation and key not in self.barred_keys, "no proof and no delegation")
        require(self.is_owner(delegation.owner, proof) and now < delegation.expires_at, "lapsed delegation")
        return delegation.owner

    def _is_authorized(self, binding, proof, now):
        if binding.publisher == binding.owner:
            return binding.owner in {OPERATOR, *proof}
        delegation = self.delegations.get(binding.publisher)
        return delegation and delegation.owner == binding.owner in proof and now < delegation.expires_at

    def _record_owner(self, key, proof):
        remaining_owners = {owner for owner in self.owners if self.is_owner(owner, proof)}
        if self.owners and key not in remaining_owners:
            self.delegations = {
                delegate: delegation
                for delegate, delegation in self.delegations.items()
                if delegation.owner in {key, *remaining_owners}
            }
            if not remaining_owners:  # nothing is inherited, except the operator's suspension
                self.bindings, self.revoked_urls, self.suspended_urls = {}, set(), {}
        self.owners = remaining_owners | {key}

    def _add_binding(self, binding):
        self.bindings = {other.target_type: other for other in self.list_live_bindings()}
        self.bindings[binding.target_type] = binding
        self.revoked_urls.discard(binding.url)
        if binding.suspended_by:
            self.suspended_urls[binding.url] = binding.target_type
        else:
            self._end_suspension(binding.target_type)
        if self.operator_suspended_urls is not None:
            self.operator_suspended_urls.add(binding.url)

    def _end_suspension(self, target_type):
        self.suspended_urls = {url: name for url, name in self.suspended_urls.items() if name != target_type}

    def _select_bindings(self, key, proof, target_type):
        require(key not in self.barred_keys, "barred")
        bindings = [
            binding
            for binding in self.bindings.values()
            if target_type in (None, binding.target_type)
            and key in {binding.publisher, binding.owner, *proof}
        ]
        require(bindings, "no binding that the key may withdraw")
        return bindings

    def _revoke_binding(self, binding, role):
        if not binding.is_revoked:
            binding.is_revoked = True
            if role == OWNER or binding.suspended_by == DELEGATE:
                binding.suspended_by = None
            self.revoked_urls.add(binding.url)

    def _end_delegation(self, delegate):
        del self.delegations[delegate]
        for binding in self.list_live_bindings():
            if binding.publisher == delegate != binding.owner:
                self._revoke_binding(binding, DELEGATE)


def _get_role(key, binding):
    return DELEGATE if key == binding.publisher != binding.owner else OWNER
