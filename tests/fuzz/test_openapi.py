"""Runs Schemathesis against the server's own OpenAPI document."""

import subprocess
import sys
from pathlib import Path

import pytest
import schemathesis

from tests.support.fault_injection import get_iteration_count
from tests.support.workload import NO_RATE_LIMIT_ARGUMENTS, Workload, send_request

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "negative_data_rejection",
    "unsupported_method",
]


@pytest.mark.parametrize("as_operator", [False, True])
def test_generated_requests_get_documented_responses(serve, sandbox, cli, tmp_path, as_operator):
    server = serve(*sandbox.server_arguments, *NO_RATE_LIMIT_ARGUMENTS)
    options = [
        "--checks",
        ",".join(CHECKS),
        "--max-examples",
        str(get_iteration_count(15, 500)),
        "--seed",
        "6",
    ]
    if as_operator:  # restricted to routes that fetch no generated URL
        token = cli("token", "new", "--data", server.data).out.strip()
        options += ["--header", f"Authorization: Bearer {token}", "--include-path-regex", "/entries"]
    command = [Path(sys.executable).with_name("schemathesis"), "run", server.url + "/openapi.json"]
    process = subprocess.run(
        [*command, *options, "--phases", "coverage,fuzzing", "--generation-database", "none"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert b'status="400"' in send_request(server.url + "/metrics").body


def test_document_is_valid_and_matches_resolve_response(serve, home):
    server = serve("--resolve-token", "secret")
    schema = schemathesis.openapi.from_url(server.url + "/openapi.json")
    schema.validate()
    assert schema.raw_schema["paths"]["/resolve"]["post"]["security"] == [{"bearer": []}]
    publisher = Workload(server.url, home).run_publisher(server.url, "publish")
    case = schema["/resolve"]["POST"].Case(
        body={"identity": publisher.subject}, media_type="application/json"
    )
    response = case.call(headers={"Authorization": "Bearer secret"})
    assert response.status_code == 200
    schema["/resolve"]["POST"].validate_response(response)
