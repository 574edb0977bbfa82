"""`find_agents` for 10 cold matches against one cold resolve, with a network delay on every round trip."""

import asyncio
from contextlib import ExitStack, closing
from functools import partial

from msgspec.structs import replace

from benchmarks.harness import measure_mean_seconds
from firsthop import PrivateKey, Publisher, Resolver, Searcher
from firsthop.demo.index_process import IndexProcess, reserve_port
from firsthop.demo.sample_data import CARD_TYPE, create_agent_card
from firsthop.demo.sandbox import Sandbox
from tests.support.fault_injection import TcpProxy
from tests.support.publishing import publish_domain_proof
from tests.support.system import wait_until

DELAY_SECONDS, AGENT_COUNT = 0.05, 10
ORIGIN_URL, PEER_URL = "https://origin.example", "https://peer.example"


class DelayProxy(TcpProxy):
    """Adds DELAY_SECONDS to each round trip, including those of a TLS handshake."""

    async def _forward_stream(self, reader, writer):
        with closing(writer):
            while data := await reader.read(65536):
                self._loop.call_later(DELAY_SECONDS / 2, writer.write, data)
            await asyncio.sleep(DELAY_SECONDS)


def run_benchmarks(bench):
    with ExitStack() as stack:
        sandbox = stack.enter_context(Sandbox(bench.create_scratch_directory()))
        ports = {"origin.example": reserve_port(), "peer.example": reserve_port()}
        for host, port in ports.items():
            sandbox.add_route(host, port)

        def start_index(host, *options):
            options += ("--public-url", f"https://{host}", *sandbox.get_tls_arguments(host))
            data = bench.create_scratch_directory() / "data"
            stack.enter_context(IndexProcess(data, *options, *sandbox.client_arguments, port=ports[host]))

        start_index("origin.example", "--listing", "open")
        publish_agents(sandbox)
        start_index("peer.example", "--peer", ORIGIN_URL, "--limit", "crawl_interval=2")
        with Searcher(PEER_URL, network=sandbox.network) as searcher:
            wait_until(lambda: searcher.search(listed=True).total == AGENT_COUNT, timeout_seconds=90)
        routes = [
            f"{host}:443:127.0.0.1:{stack.enter_context(DelayProxy(port)).port}"
            for host, port in (ports | {"": sandbox.https_port}).items()
        ]
        delay_dns_responses(sandbox.zone)
        measure_cold_calls(bench, replace(sandbox.network, connect_to=tuple(routes)))


def publish_agents(sandbox):
    with Publisher(ORIGIN_URL, PrivateKey.generate(), network=sandbox.network) as publisher:
        for number in range(AGENT_COUNT):
            domain = f"bakery{number}.example"
            url = f"https://cards.{domain}/orders.json"
            sandbox.site.put(
                url, create_agent_card("Orders", f"https://{domain}/a2a", "Sells birthday cakes.")
            )
            publish_domain_proof(sandbox, domain, ORIGIN_URL, publisher.did)
            publisher.publish(f"orders@{domain}", url, CARD_TYPE, subject_type="agent-name", list=True)


def delay_dns_responses(zone):
    receive_datagram = zone.datagram_received
    zone.datagram_received = lambda *arguments: asyncio.get_running_loop().call_later(
        DELAY_SECONDS, receive_datagram, *arguments
    )


def measure_cold_calls(bench, network):
    def measure_call(index_url, call):
        with Resolver(index_url, network=network, home=bench.create_scratch_directory()) as resolver:
            return measure_mean_seconds(partial(call, resolver))

    def find_all_agents(resolver):
        matches = resolver.find_agents("order a birthday cake", protocol="a2a")
        assert len(matches) == AGENT_COUNT, matches.failures

    measure_call(PEER_URL, find_all_agents)  # imports the client's modules
    seconds = bench.measure_interleaved(
        resolve=partial(
            measure_call, ORIGIN_URL, lambda resolver: resolver.resolve("orders@bakery0.example")
        ),
        local=partial(measure_call, ORIGIN_URL, find_all_agents),
        peer=partial(measure_call, PEER_URL, find_all_agents),
    )
    bench.report_figure("one cold resolve, 50 ms round trips", seconds["resolve"] * 1000, "ms")
    for name, label in {"local": "10 cold matches", "peer": "10 cold matches through a peer"}.items():
        ratio = seconds[name] / seconds["resolve"]
        bench.report_figure(f"find_agents, {label}, against one cold resolve", ratio, "×", at_most=3)
