"""A real index, publishers and resolvers for one subject, on loopback and on a fake clock."""

import json
import urllib.error
import urllib.request
from contextlib import ExitStack, closing, contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from firsthop import Limits, PrivateKey, Publisher, Resolver
from firsthop.client import statement_client
from firsthop.client.resolver import clocks
from firsthop.core.limits import HOUR
from firsthop.index import backup
from firsthop.index.context import Index
from firsthop.index.registry.bulk_import import import_bindings
from firsthop.index.registry.jobs import create_registry_jobs
from firsthop.index.settings import Settings
from firsthop.web import rate_limit
from tests.conftest import get_database_url
from tests.support.descriptors import create_server_card
from tests.support.publishing import publish_domain_proof
from tests.support.registry_simulator import CARD, MCP, create_card, create_catalog, create_entry
from tests.support.system import FakeClock

DOMAIN = "shop.example"
AGENT_NAME = f"orders@{DOMAIN}"
DIRECT_URL = f"https://{DOMAIN}/.well-known/agent-card.json"
OTHER_CARD_URL, MCP_URL = "https://cards.example/a2a.json", "https://cards.example/mcp.json"
TARGET_TYPES = {DIRECT_URL: CARD, OTHER_CARD_URL: CARD, MCP_URL: MCP}

_RATE_LIMIT = 20
_INDEX_LIMITS = Limits(
    misses_per_minute=_RATE_LIMIT, refusals_per_minute=_RATE_LIMIT, revocation_checks_per_minute=_RATE_LIMIT
)
_CLIENT_LIMITS = Limits(fallback_timeout=15, resolve_seconds=60)


class SimulatedDeployment(ExitStack):
    """`subject` has a direct path to DIRECT_URL. `new_data` is the factory of data directories."""

    def __init__(self, server, sandbox, new_data, directory, subject):
        super().__init__()
        self.server, self.subject = server, subject
        self._sandbox, self._new_data, self._directory = sandbox, new_data, directory
        self.clock, self._rate_limit_clock = FakeClock(), FakeClock()
        self._publishers = {}
        patch = self.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(statement_client, "time", SimpleNamespace(time=self.clock, monotonic=self.clock))
        patch.setattr(rate_limit, "time", SimpleNamespace(monotonic=self._rate_limit_clock))
        patch.setattr(clocks, "get_system_uptime", lambda: 0)  # Only `clock` ages the caches.
        self._deploy_documents()
        self.data_directory = new_data()
        self.callback(server.stop_index)
        self.callback(server.response_overrides.clear)
        self.start_index()

    @property
    def index(self):
        return self.server.services.index

    def get_publisher(self, key_name):
        """Return the publisher with the key `key_name`. All publishers share one home directory."""
        if key_name not in self._publishers:
            publisher = Publisher(self.server.url, PrivateKey.generate(), home=self._directory / "publishers")
            self._publishers[key_name] = self.enter_context(publisher)
        return self._publishers[key_name]

    def create_resolver(self, home_name, **options):
        options |= {"network": self._sandbox.network, "clock": self.clock, "limits": _CLIENT_LIMITS}
        return self.enter_context(Resolver(self.server.url, home=self._directory / home_name, **options))

    def publish_proof(self, key_names):
        """Replace the proof, and advance the clock until the index may no longer reuse its last check."""
        dids = [self.get_publisher(key_name).did for key_name in sorted(key_names)]
        publish_domain_proof(self._sandbox, DOMAIN, self.server.url, *dids)
        self.clock.advance(120)

    def start_index(self):
        self.server.start_index(Index(self._create_settings(self.data_directory), self.clock))

    def run_jobs(self):
        for job in create_registry_jobs(self.server.services):
            self.server.run_coroutine(job.run())

    def import_bindings(self, rows):
        """Import `rows` of subject, subject type, target type and URL. Return the count of each result."""
        path = self._directory / "bindings.csv"
        path.write_text("\n".join(["subject,subjectType,targetType,targetUrl", *map(",".join, rows)]))
        return import_bindings(self.index, path, lambda *_: nullcontext(lambda _: None))

    def create_backup(self):
        """Return the directory of a new backup."""
        output_directory = self._new_data().parent / "backup"
        backup.create_backup(self.index, output_directory, lambda _: None)
        return output_directory

    def restore_backup(self, backup_directory):
        """Stop the index, serve a restore of `backup_directory`, and return the old database's location."""
        self.server.stop_index()
        old_location = get_database_url(self.data_directory) or self.data_directory
        self.data_directory = self._new_data()
        backup.restore_backup(backup_directory, self._create_settings(self.data_directory), lambda _: None)
        self.start_index()
        return old_location

    def reset_rate_limits(self):
        self._rate_limit_clock.advance(HOUR)

    def exhaust_rate_limit(self, path, document):
        """Post `document` to `path` until the index responds 429, as another client at this address may."""
        request = urllib.request.Request(
            self.server.url + path, json.dumps(document).encode(), {"Content-Type": "application/json"}
        )
        assert any(_get_http_status(request) == 429 for _ in range(_RATE_LIMIT + 1))

    @contextmanager
    def simulate_outage(self):
        self.server.stop_index()
        yield
        self.start_index()

    def _create_settings(self, data_directory):
        return Settings(
            data=data_directory,
            database=get_database_url(data_directory),
            public_url=self.server.url,
            network=self._sandbox.network,
            limits=_INDEX_LIMITS,
            catalogue=False,
        )

    def _deploy_documents(self):
        site, catalog_url = self._sandbox.site, f"https://{DOMAIN}/.well-known/ai-catalog.json"
        site.requests.clear()
        for url, target_type in TARGET_TYPES.items():
            site.put(url, create_card() if target_type == CARD else create_server_card())
        if self.subject == DOMAIN:
            site.remove(catalog_url)
        else:
            site.put(catalog_url, create_catalog(create_entry("orders", DIRECT_URL)))


def _get_http_status(request):
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30)
    except urllib.error.HTTPError as error:
        response = error
    with closing(response):
        return response.status
