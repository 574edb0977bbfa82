import io
import sys
import threading

import pytest

from firsthop import MalformedRequest, Resolution
from firsthop.demo.sandbox import SiteResponse
from tests.support.registry_simulator import create_card

ORDERS, UNKNOWN = "orders@moon.example", "nobody@moon.example"


@pytest.fixture
def run_resolve(cli, sandbox, binding):
    options = "--index", "https://index.example", "--paths", "registry-only", *sandbox.client_arguments
    return lambda *arguments, expect=0: cli("resolve", *arguments, *options, expect=expect)


def test_each_subject_gets_a_result_or_a_typed_error_in_order(resolver, registry, binding):
    registry.update_target(registry.publish_binding("old@moon.example", binding.target_url), status="revoked")
    results = resolver.resolve_many(iter(["old@moon.example", ORDERS, "not a subject", UNKNOWN, ORDERS]))
    assert [(subject, type(result).__name__) for subject, result in results.items()] == [
        ("old@moon.example", "Revoked"),
        (ORDERS, "Resolution"),
        ("not a subject", "MalformedRequest"),
        (UNKNOWN, "NotFound"),
    ]
    assert results[ORDERS].endpoint.url == "https://agents.example/orders"
    assert resolver.resolve_many([]) == {}


def test_concurrency_is_reached_and_not_exceeded(resolver, registry, sandbox):
    barrier, active_urls, active_counts = threading.Barrier(3, timeout=30), set(), []

    def serve_card(request):
        active_urls.add(request.url)
        active_counts.append(len(active_urls))
        barrier.wait()
        active_urls.remove(request.url)
        return SiteResponse(create_card())

    subjects = [f"agent{number}@moon.example" for number in range(9)]
    for number, subject in enumerate(subjects):
        sandbox.site.set_handler(url := f"https://cards.example/{number}", serve_card)
        registry.publish_binding(subject, url)
    results = resolver.resolve_many(subjects, concurrency=3)
    assert ({type(result) for result in results.values()}, max(active_counts)) == ({Resolution}, 3)


@pytest.mark.parametrize(("subjects", "concurrency"), [(ORDERS, 1), ([ORDERS], 0)])
def test_invalid_arguments_are_rejected(resolver, subjects, concurrency):
    with pytest.raises(MalformedRequest):
        resolver.resolve_many(subjects, concurrency=concurrency)


def test_command_takes_arguments_a_file_or_standard_input(run_resolve, tmp_path, monkeypatch):
    content = f"\ufeff# agents\r\n\r\n  {ORDERS} \r\n{UNKNOWN}".encode()
    (tmp_path / "subjects.txt").write_bytes(content)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    for arguments in [(ORDERS, UNKNOWN), ("--subjects-file", tmp_path / "subjects.txt"), ("-",)]:
        found, missing = run_resolve(*arguments, "--json", expect=1).json["results"]
        assert (found["subject"], found["resolution"]["signed"]) == (ORDERS, True)
        assert (missing["subject"], missing["error"]["code"]) == (UNKNOWN, "not-found")


def test_file_of_one_subject_is_still_a_list(run_resolve, tmp_path):
    (tmp_path / "subjects.txt").write_text(ORDERS)
    assert len(run_resolve("--subjects-file", tmp_path / "subjects.txt", "--json").json["results"]) == 1
    (tmp_path / "subjects.txt").write_text(ORDERS, encoding="utf-16")
    assert "not UTF-8" in run_resolve("--subjects-file", tmp_path / "subjects.txt", expect=1).err


def test_command_exits_with_the_highest_status(run_resolve, sandbox, binding):
    sandbox.site.put(binding.target_url, "", status=503)
    output = run_resolve(ORDERS, UNKNOWN, expect=3).out
    assert "error       unavailable: " in output
    assert "error       not-found: " in output
    assert "SUBJECT" in run_resolve(expect=2).err
