"""The overhead of the address guard, and the cost of each evidence check, against the sandbox."""

import asyncio
import ssl
import time

import aiohttp

from firsthop.core.keys import PrivateKey
from firsthop.core.subjects import parse_subject
from firsthop.demo.sandbox import Sandbox
from firsthop.evidence.model import Claim, Grant, Proof, build_token_audience
from firsthop.index.context import Index
from firsthop.index.services import Services
from firsthop.index.settings import Settings
from firsthop.net.http import Fetcher
from tests.support.issuer import Issuer, TrustDomain

INDEX_URL = "https://index.example"


def run_benchmarks(bench):
    with Sandbox(bench.create_scratch_directory()) as sandbox:
        asyncio.run(_measure_requests(bench, sandbox))
        asyncio.run(_measure_evidence_checks(bench, sandbox))


async def _measure_cpu_milliseconds(function, call_count):
    """Return the mean CPU time of `function` in this thread, which excludes the sandbox's thread."""
    await function()
    start_time = time.thread_time()
    for _ in range(call_count):
        await function()
    return (time.thread_time() - start_time) / call_count * 1000


async def _measure_requests(bench, sandbox):
    url, fetcher = f"https://127.0.0.1:{sandbox.https_port}/", Fetcher(sandbox.network)
    tls_context = ssl.create_default_context(cafile=sandbox.authority.file)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls_context)) as session:

        async def send_plain_request():
            async with session.post(url, data=b"{}") as response:
                await response.read()

        async def send_guarded_request():
            await fetcher.request(url, method="POST", body=b"{}", max_bytes=2**25, trusted_origin=url)

        for name, size, call_count in (("2 KB", 2000, 1000), ("20 MB", 20_000_000, 3)):
            sandbox.site.put(url, bytes(size))
            rounds = [
                [
                    await _measure_cpu_milliseconds(send_request, call_count)
                    for send_request in (send_guarded_request, send_plain_request)
                ]
                for _ in range(bench.round_count)
            ]
            guarded_ms, plain_ms = map(min, zip(*rounds, strict=True))
            bench.report_figure(f"guarded request over TLS, {name}: CPU", guarded_ms, "ms")
            bench.report_figure(
                f"guarded request over TLS, {name}: against bare aiohttp", guarded_ms / plain_ms, "×"
            )


async def _measure_evidence_checks(bench, sandbox):
    key, domain = PrivateKey.generate().public.did, TrustDomain(bench.create_scratch_directory())
    audience = build_token_audience(INDEX_URL, key)
    index = Index(
        Settings(
            data=bench.create_scratch_directory(), network=sandbox.network, spiffe_bundles=(domain.setting,)
        )
    )
    services = Services(index)
    other_grants = tuple(Grant(PrivateKey.generate().public.did, INDEX_URL) for _ in range(499))
    for name, subject, credential, grants in (
        ("domain, by TXT", "txt.example", None, ()),
        ("domain, by file", "one.example", None, ()),
        ("domain, by a file of 500 keys", "many.example", None, other_grants),
        ("did:web", "did:web:one.example", None, ()),
        ("platform, RS256", "github:acme/agent", Issuer(sandbox, key_type="RSA").issue_token(audience), ()),
        ("workload, ES256", "spiffe://prod.example/api", domain.issue_token(audience), ()),
    ):
        claim = Claim(parse_subject(subject), key, INDEX_URL, credential)
        provider = services.evidence.get_provider(claim.anchor)
        steps = provider.list_steps(claim, Proof(type="", grants=grants))
        if "TXT" in name:
            sandbox.zone.put(steps[1].where, "TXT", steps[1].content)
        elif credential is None:
            sandbox.site.put(steps[0].where, steps[0].content)

        async def check_evidence(provider=provider, claim=claim):
            assert (await provider.check_claim(claim, time.time())).find_grant(key, INDEX_URL)

        bench.report_figure(
            f"check evidence, {name}: CPU", await _measure_cpu_milliseconds(check_evidence, 100), "ms"
        )
    await services.aclose()
