"""Interoperability in both directions with the deployed implementation, aimarket-hub."""

import json

from tests.support.catalogue_simulator import create_entry
from tests.support.hub import Hub
from tests.support.system import require_shared_file
from tests.support.workload import send_request


def write_schemas(directory):
    """Write equivalents of the JSON Schemas that the hub has in its source tree but not in its package."""

    def create_object_schema(**required):
        return {"type": "object", "required": list(required), "properties": required}

    def create_array_schema(items, min_items=0):
        return {"type": "array", "items": items, "minItems": min_items}

    text, version = {"type": "string"}, {"enum": ["v1", "v2"]}
    schemas = {
        "well-known.json": create_object_schema(
            name=text,
            protocol_versions=create_array_schema(version, 1),
            manifest_url=text,
            signer_public_key=text,
            peers=create_array_schema(create_object_schema(url=text, name=text)),
        ),
        "manifest.json": create_object_schema(
            protocol_version=version,
            generated_at=text,
            tools=create_array_schema(
                create_object_schema(
                    name=text, description=text, input_schema=create_object_schema(), product_id=text
                )
            ),
            signature=create_object_schema(algorithm={"const": "ed25519"}, public_key=text, value=text),
        ),
    }
    for name, schema in schemas.items():
        (directory / name).write_text(json.dumps(schema))
    return str(directory)


def test_verify_accepts_a_live_hub(tmp_path, cli):
    with Hub(tmp_path / "hub", [create_entry("übersetzen", price_per_call_usd=0.00001)]) as hub:
        first, second = (cli("verify", hub.url, "--json").json for _ in range(2))
    # The hub adds one built-in entry.
    assert (first["entries"], first["firstContact"], second["firstContact"]) == (2, True, False)


def test_hub_accepts_catalogue_of_real_tools_during_key_rotation(tmp_path, serve, cli, new_data):
    hub = Hub(tmp_path / "hub", AIMARKET_SCHEMA_DIR=write_schemas(tmp_path))
    path, data = require_shared_file("data/real-tools.jsonl"), new_data()
    cli("catalogue", "add", path, "--data", data)
    cli("rotate", "announce", "--data", data)
    discovery = send_request(serve(data=data).url + "/.well-known/ai-market.json")
    catalogue = send_request(discovery.json["manifest_url"])
    tools = catalogue.json["tools"]
    assert len({(tool.pop("product_id"), tool["name"]) for tool in tools}) == 5503
    # One example of an invalid schema: `exclusiveMinimum` is a boolean, as in draft 4.
    assert "input_schema_error" in tools[56]
    for tool in tools:
        tool.pop("input_schema_error", None)
    assert tools == [json.loads(line) for line in path.read_bytes().splitlines()]
    assert hub.validate_documents(discovery.body, catalogue.body) == {"signed": True, "errors": []}
    tampered_result = hub.validate_documents(
        discovery.body, catalogue.body.replace(b'"product_id"', b'"other"', 1)
    )
    assert tampered_result["errors"] and not tampered_result["signed"]
