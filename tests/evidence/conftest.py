import pytest

from firsthop.core.keys import PrivateKey
from firsthop.core.subjects import parse_subject
from firsthop.evidence.model import Claim
from firsthop.index.services import Services


class EvidenceHarness:
    """Calls an index's evidence providers as the registry does."""

    url = "https://index.example"
    key, other_key = (PrivateKey(bytes([n]) * 32).public.did for n in (1, 2))

    def __init__(self, index):
        self.index, self.services = index, Services(index)
        self.evidence = self.services.evidence

    def _prepare_claim(self, text, credential=None, key=key, index=url):
        subject = parse_subject(text)
        return self.evidence.get_provider(subject), Claim(subject.anchor, key, index, credential)

    async def check_claim(self, text, credential=None, **fields):
        provider, claim = self._prepare_claim(text, credential, **fields)
        return await provider.check_claim(claim, self.index.clock())

    async def is_authorized(self, text, credential=None, key=key):
        return (await self.check_claim(text, credential, key=key)).find_grant(key, self.url) is not None

    def list_steps(self, text, current=None, **fields):
        provider, claim = self._prepare_claim(text, **fields)
        return provider.list_steps(claim, current)


@pytest.fixture
async def create_harness(open_index, sandbox):
    """A factory whose keyword arguments are fields of Settings."""
    harnesses = []

    def build_harness(**fields):
        harnesses.append(EvidenceHarness(open_index(**{"network": sandbox.network} | fields)))
        return harnesses[-1]

    yield build_harness
    for harness in harnesses:
        await harness.services.aclose()


@pytest.fixture
def harness(create_harness):
    return create_harness()
