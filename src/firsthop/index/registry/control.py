"""Reports which other keys control a domain or a did:web, and the bindings that depend on them."""

from msgspec.structs import replace

from firsthop.core.errors import Reason, Unauthorized
from firsthop.core.reports import ControlReport
from firsthop.core.statements import SignedStatement
from firsthop.evidence.model import Claim, EvidenceProvider, Proof, ProofStep
from firsthop.index.registry.authorization import apply_proof
from firsthop.index.registry.reports import build_binding_report
from firsthop.index.registry.transaction import RegistryTransaction
from firsthop.store import binding_store, subject_state_store

_PAGE_SIZE = 200


def list_other_keys(claim: Claim, proof: Proof) -> list[str]:
    """Return the keys besides `claim.key` that `proof` authorizes at this index. The proof is public."""
    keys = dict.fromkeys(grant.key for grant in proof.grants if grant.index in (None, claim.index))
    return [key for key in keys if key != claim.key]


def list_replacement_steps(provider: EvidenceProvider, claim: Claim, proof: Proof) -> list[ProofStep]:
    """Return instructions for a proof that authorizes only `claim.key` here. Other indexes' keys remain."""
    grants = [
        grant for grant in proof.grants if grant.key == claim.key or grant.index not in (None, claim.index)
    ]
    return [
        replace(step, summary=_REPLACEMENT_SUMMARIES[step.kind])
        for step in provider.list_steps(claim, replace(proof, grants=tuple(grants)))
    ]


_REPLACEMENT_SUMMARIES = {
    "file": "Replace the file with this one",
    "dns-txt": "Make these the only firsthop TXT records at this name, one per line",
    "did-document": "Serve this DID document, or leave only its key under assertionMethod in yours",
}


def build_control_report(
    transaction: RegistryTransaction, signed: SignedStatement, claim: Claim, proof: Proof, started_at: float
) -> ControlReport:
    """Apply `proof`, fetched at `started_at`, and return one page of other keys' live bindings.

    The caller must have verified that `proof` authorizes the key. Raises Unauthorized if it is barred.
    """
    connection = transaction.connection
    if subject_state_store.is_key_barred(connection, claim.key):
        raise Unauthorized("this key was barred as compromised", reason=Reason.BARRED)
    apply_proof(transaction, claim.anchor, proof, started_at)  # a removed key loses its grant immediately
    page = binding_store.list_by_anchor(
        connection, str(claim.anchor), signed.statement.after or "", _PAGE_SIZE
    )
    return ControlReport(
        other_keys=list_other_keys(claim, proof),
        bindings=[
            build_binding_report(connection, binding, transaction.fingerprinter, transaction.now)
            for binding in page
            if binding.owner != claim.key
        ],
        after=page[-1].target.id if len(page) == _PAGE_SIZE else None,
    )
