"""Fixtures for the resolver's tests."""

import os
from contextlib import ExitStack

import pytest

from firsthop import Limits, Policy, Problem, Resolver
from firsthop.client.resolver import clocks
from tests.support.registry_simulator import RegistrySimulator, create_card


@pytest.fixture(autouse=True)
def no_system_certificates(monkeypatch):
    """Skip loading the system CA bundle, which would dominate the run time of each test."""
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)


@pytest.fixture
def registry(sandbox, clock):
    return RegistrySimulator(sandbox, clock)


@pytest.fixture
def binding(sandbox, registry):
    """A binding of orders@moon.example to a card on another host."""
    sandbox.site.put("https://cards.example/orders.json", create_card())
    return registry.publish_binding("orders@moon.example", "https://cards.example/orders.json")


@pytest.fixture
def create_resolver(sandbox, clock, monkeypatch):
    """A factory of resolvers with the fake clock and long timeouts. It also accepts Policy fields."""
    monkeypatch.setattr(clocks, "get_system_uptime", lambda: 0)  # Only `clock.advance` ages the cache.
    with ExitStack() as stack:

        def open_resolver(index="https://index.example", **options):
            policy_fields = {name: options.pop(name) for name in Policy.__struct_fields__ if name in options}
            defaults = {
                "network": sandbox.network,
                "clock": clock,
                "limits": Limits(fallback_timeout=15, resolve_seconds=60),
            }
            return stack.enter_context(Resolver(index, policy=Policy(**policy_fields), **defaults | options))

        yield open_resolver


@pytest.fixture
def resolver(create_resolver):
    return create_resolver(paths="registry-only")


@pytest.fixture
def get_resolve_error():
    """A function that resolves a subject and returns its error as "code" or "code/reason"."""

    def resolve_subject(resolver, subject="orders@moon.example", **options):
        with pytest.raises(Problem) as error_info:
            resolver.resolve(subject, **options)
        return "/".join(filter(None, [error_info.value.code, error_info.value.reason]))

    return resolve_subject
