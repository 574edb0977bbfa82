"""Fills an index with every kind of stored state, and reads that state back through public interfaces."""

import json
import time
from dataclasses import dataclass, replace

from firsthop.demo.sample_data import CARD_TYPE, TOOLS
from tests.upgrade.deployment import INDEX_URL, format_timestamp

# Subject -> the name of the card that it resolves to, or the error code.
EXPECTED_RESOLUTIONS = {
    "shop.example": "shop",
    "orders@shop.example": "orders",
    "urn:air:shop.example:billing": "billing",
    "https://shop.example/assistant": "assistant",
    "file-proof.example": "file-proof",
    "mailto:john@mail.example": "john",
    "superseded@shop.example": "second-version",
    "transferred.example": "new-owner",
    "delegated@shop.example": "delegated",
    "imported.example": "imported",
    "imported-then-proven.example": "proven",
    "paused@shop.example": "suspended",
    "suspended@shop.example": "suspended",
    "unverifiable.example": "unverifiable",
    "expired@shop.example": "stale",
    "future@shop.example": "stale",
    "revoked@shop.example": "revoked",
    "undelegated@shop.example": "revoked",
    "barred.example": "revoked",
    "imported-then-revoked.example": "revoked",
    "pending.example": "not-found",
    "erased@shop.example": "not-found",
    "imported-then-erased.example": "not-found",
}
PUBLISHERS = ["owner", "card_host", "john", "previous_owner", "new_owner", "barred", "claimant", "unproven"]
SOURCE_URL = "https://tools.example/tools.json"
ADMITTED_PEER, PENDING_PEER, REMOVED_PEER = (
    f"https://{name}.example" for name in ("harbour", "pending", "removed")
)


@dataclass
class SampleRecords:
    """The values that the index or its users received while the sample was stored."""

    binding_ids: list[str]
    """Of live, superseded, revoked and erased bindings."""
    revoked_statement: str
    unused_mail_code: str
    operator_token: str
    removed_operator_token: str


def store_sample(deployment):
    """Store the sample in the running index of `deployment`, whose `proof_reuse` must be 1 second."""
    binding_ids = _store_owner_bindings(deployment) + _store_other_bindings(deployment)
    revoked_statement = _store_revoked_binding(deployment)
    _store_attestations(deployment)
    _store_catalogue(deployment)
    _store_peers(deployment)
    tokens = [deployment.run_operator("token", "new", name)["token"] for name in ("laptop", "stolen")]
    deployment.run_operator("token", "remove", "stolen")
    mail_code = deployment.request_mail_code("claimant", "mailto:jane@mail.example", "jane")
    return SampleRecords(binding_ids, revoked_statement, mail_code, *tokens)


def _store_owner_bindings(deployment):
    deployment.set_dns_proof("shop.example", "owner")
    binding_ids = []

    def publish_card(subject, card_name, *options, user="owner"):
        type_options = ["--subject-type", "agent-name"] if "@" in subject else []
        binding_ids.append(deployment.publish_card(user, subject, card_name, *type_options, *options)["id"])

    publish_card("shop.example", "shop", "--ttl", "600")
    expiry_time = time.time() + 5
    publish_card("expired@shop.example", "expired", "--expires", format_timestamp(expiry_time))
    publish_card("urn:air:shop.example:billing", "billing", "--expires", "90d", "--successor", "shop.example")
    publish_card("https://shop.example/assistant", "assistant")
    publish_card("future@shop.example", "future", "--valid-from", "30d")
    publish_card("superseded@shop.example", "first-version")
    publish_card("superseded@shop.example", "second-version")
    # A subject with two bindings; the card is the newer one.
    gateway = [
        "--target",
        "https://gateway.example/",
        "--target-type",
        "application/json",
        "--method",
        "gateway",
    ]
    deployment.run_client("owner", "publish", "orders@shop.example", "--subject-type", "agent-name", *gateway)
    for name in ("orders", "paused", "suspended", "erased"):
        publish_card(f"{name}@shop.example", name if name == "orders" else f"{name}-card")
    deployment.run_client("owner", "suspend", "paused@shop.example")
    deployment.run_operator(
        "bindings", "suspend", "suspended@shop.example", "--reason", "Reported for phishing"
    )
    deployment.run_client("owner", "erase", "erased@shop.example")

    delegate_options = ["--to", deployment.get_did("card_host"), "--subject-type", "agent-name"]
    for name in ("delegated", "undelegated"):
        deployment.run_client("owner", "delegate", f"{name}@shop.example", *delegate_options)
        publish_card(f"{name}@shop.example", name, user="card_host")
    deployment.run_client("owner", "undelegate", "undelegated@shop.example", *delegate_options)
    time.sleep(max(0, expiry_time - time.time()))
    # This stores the status `expired` now. A scheduled job would log it between two reads of the state.
    deployment.run_operator("bindings", "suspend", "expired@shop.example", "--reason", "Test")
    deployment.run_operator("bindings", "reinstate", "expired@shop.example")
    assert deployment.run_client("owner", "history")["events"][-1]["status"] == "expired"
    return binding_ids


def _store_other_bindings(deployment):
    proof = {"firsthop": [{"key": deployment.get_did("owner"), "index": INDEX_URL}]}
    deployment.sandbox.site.put("https://file-proof.example/.well-known/proof.json", proof)
    code = deployment.request_mail_code("john", "mailto:john@mail.example", "john")
    bindings = [
        deployment.publish_card("owner", "file-proof.example", "file-proof"),
        deployment.publish_card("john", "mailto:john@mail.example", "john", "--code", code),
        deployment.publish_card("john", deployment.get_did("john"), "did-key"),
    ]
    for user, domain, card_name in [
        ("previous_owner", "transferred.example", "previous-owner"),
        ("new_owner", "transferred.example", "new-owner"),
        ("barred", "barred.example", "barred"),
        ("unproven", "unverifiable.example", "restored-proof"),
    ]:
        deployment.set_dns_proof(domain, user)
        bindings.append(deployment.publish_card(user, domain, card_name))
    deployment.run_client("barred", "key", "bar")
    deployment.sandbox.zone.remove("_firsthop.unverifiable.example")
    time.sleep(1)  # proof_reuse
    deployment.run_client("unproven", "renew", "unverifiable.example", expect=1)
    deployment.publish_card("claimant", "pending.example", "pending", expect=1)
    return [binding["id"] for binding in bindings]


def _store_revoked_binding(deployment):
    """Publish and revoke a subject, and return the publish statement for a later replay."""
    statement = deployment.sign_statement(
        "owner",
        action="publish",
        sequence=1,
        subject="revoked@shop.example",
        subjectType="agent-name",
        targetType=CARD_TYPE,
        targetUrl=deployment.host_card("revoked-card"),
    )
    deployment.send_request("POST", "/statements", json={"statement": statement}).raise_for_status()
    deployment.run_client("owner", "revoke", "revoked@shop.example", "--successor", "orders@shop.example")
    return statement


def import_attestations(deployment):
    domains = [subject for subject in EXPECTED_RESOLUTIONS if subject.startswith("imported")]
    csv_file = deployment.homes_directory / "import.csv"
    csv_file.write_text(
        "".join(f"{name},{CARD_TYPE},{deployment.host_card('imported')}\n" for name in domains)
    )
    return deployment.run_operator("bindings", "import", csv_file)


def _store_attestations(deployment):
    import_attestations(deployment)
    deployment.run_operator("bindings", "revoke", "imported-then-revoked.example")
    deployment.run_operator("bindings", "erase", "imported-then-erased.example")
    deployment.set_dns_proof("imported-then-proven.example", "owner")
    deployment.publish_card("owner", "imported-then-proven.example", "proven")


def _add_catalogue_file(deployment, entries):
    entries_file = deployment.homes_directory / "entries.json"
    entries_file.write_text(json.dumps(entries))
    deployment.run_operator("catalogue", "add", entries_file)


def _store_catalogue(deployment):
    _add_catalogue_file(deployment, TOOLS["index"])
    deployment.sandbox.site.put(SOURCE_URL, TOOLS["observatory"])
    deployment.run_operator_online("catalogue", "add", SOURCE_URL, "--refresh", "1h")


def _store_peers(deployment):
    """Each peer is a static export of one other index."""
    peer = replace(deployment, data_directory=deployment.homes_directory / "peer-data")
    _add_catalogue_file(peer, TOOLS["harbour"])
    for peer_url in (ADMITTED_PEER, PENDING_PEER, REMOVED_PEER):
        site_directory = deployment.homes_directory / peer_url.removeprefix("https://")
        peer.run_operator("catalogue", "export", site_directory, "--url", peer_url)
        for path in filter(lambda path: path.is_file(), site_directory.rglob("*")):
            deployment.sandbox.site.put(f"{peer_url}/{path.relative_to(site_directory)}", path.read_bytes())
        deployment.run_operator_online("peers", "add", peer_url)
    deployment.run_operator_online("peers", "admit", ADMITTED_PEER)
    deployment.run_operator("peers", "remove", REMOVED_PEER)


def read_state(deployment, records):
    """Return what the running index reports, by kind, without the members that a release may change."""

    def get_json(path, **options):
        return deployment.send_request("GET", path, **options).json()

    authorization = {"Authorization": f"Bearer {records.operator_token}"}
    subjects = [*EXPECTED_RESOLUTIONS, deployment.get_did("john")]
    state = {
        "lookups": {
            subject: deployment.send_request("POST", "/resolve", json={"identity": subject}).json()
            for subject in subjects
        },
        "revocations": {
            # Here issuedAt is the time of the request.
            binding_id: get_json(f"/revocations/{binding_id}") | {"issuedAt": None}
            for binding_id in records.binding_ids
        },
        "publisher_reports": {user: deployment.run_client(user, "status") for user in PUBLISHERS},
        "histories": {user: deployment.run_client(user, "history") for user in PUBLISHERS},
        "checkpoint": deployment.send_request("GET", "/log/checkpoint").raise_for_status().text,
        "index_keys": deployment.run_operator("rotate", "show"),
        "catalogue": get_json("/catalogue")["capabilities"],
        "catalogue_entries": get_json("/admin/catalogue/entries", headers=authorization),
        "catalogue_sources": get_json("/admin/catalogue/sources", headers=authorization),
        "peers": deployment.run_operator("peers", "list"),
        "operator_tokens": deployment.run_operator("token", "list"),
    }
    return _remove_volatile_members(state)


# A release may reword prose and sign again. Each resolve verifies the signatures.
_VOLATILE_MEMBERS = {"detail", "title", "explanation", "nextStep", "signatures"}


def _remove_volatile_members(value):
    if isinstance(value, dict):
        return {
            name: _remove_volatile_members(item)
            for name, item in value.items()
            if name not in _VOLATILE_MEMBERS
        }
    return [*map(_remove_volatile_members, value)] if isinstance(value, list) else value


def select_members(actual, expected):
    """Return `actual` without the object members that `expected` lacks, since a release may add members."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {name: select_members(actual[name], item) for name, item in expected.items() if name in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return [*map(select_members, actual, expected, strict=True)]
    return actual
