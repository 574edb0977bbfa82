"""Populates the catalogue of a running server, for the tests of the APIs that expose it."""

import json
import subprocess
import sys

from firsthop import PrivateKey, Publisher
from tests.support.descriptors import A2A, create_card
from tests.support.publishing import publish_domain_proof

MCP = "application/mcp-server-card+json"
WEATHER_SERVER = {
    "name": "com.acme/weather",
    "description": "Weather forecasts and storm alerts",
    "version": "1.2.0",
    "remotes": [{"type": "streamable-http", "url": "https://mcp.acme.example/mcp"}],
}
SLIDES_SKILL = {
    "@context": {"acme": "https://acme.example/vocab#"},
    "identifier": "urn:air:acme.example:office/slides",
    "displayName": "Slides",
    "type": "application/agent-skills+md",
    "url": "https://acme.example/slides.md",
    "description": "Creates presentation slides",
    "tags": ["office"],
    "representativeQueries": ["make a slide deck", "turn notes into a presentation"],
    "metadata": {"tier": "gold", "firsthopSubject": "forged.example"},
    "trustManifest": {
        "identity": "did:web:acme.example",
        "attestations": [{"type": "SOC2", "uri": "https://acme.example/soc2", "mediaType": "text/html"}],
    },
    "acme:region": ["eu", "us"],
    "score": 1000,
}
TRANSLATOR_COUNT = 12


def add_documents(server, *documents):
    paths = [server.data.parent / f"document-{number}.json" for number in range(len(documents))]
    for path, document in zip(paths, documents, strict=True):
        path.write_text(json.dumps(document))
    command = [sys.executable, "-m", "firsthop", "catalogue", "add", *paths, "--data", server.data]
    subprocess.run(command, check=True, capture_output=True)


def add_sample_documents(server):
    """Add an MCP server, an A2A agent, an ARD skill and `TRANSLATOR_COUNT` plain entries."""
    translators = [
        {"name": f"translate {number}", "description": "Translates text", "input_schema": {"type": "object"}}
        for number in range(TRANSLATOR_COUNT)
    ]
    add_documents(server, WEATHER_SERVER, create_card(), {"entries": [SLIDES_SKILL]}, translators)


def publish_agent(server, sandbox, subject, description, is_listed):
    """Publish a card with one skill for `subject`, and return the publisher's key."""
    name, _, domain = subject.partition("@")
    skills = [{"id": name, "name": name, "description": description, "tags": []}]
    sandbox.site.put(
        f"https://{domain}/card.json", create_card(f"https://{domain}/a2a", name=name, skills=skills)
    )
    key = PrivateKey.generate()
    with Publisher(server.url, key, home=server.data.parent / "home") as publisher:
        publish_domain_proof(sandbox, domain, server.url, publisher.did)
        publisher.publish(subject, f"https://{domain}/card.json", A2A, list=is_listed)
    return key
