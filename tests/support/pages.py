"""An HTML parser for tests without a browser, and CLI commands that create test data."""

import json
import subprocess
import sys
from html.parser import HTMLParser

import httpx

HTML_MARKUP = '<img src=x onerror="alert(1)">'
CARD = "application/a2a-agent-card+json"


class ParsedPage(HTMLParser):
    def __init__(self, response):
        super().__init__()
        assert response.headers["content-type"] == "text/html; charset=utf-8", response.text
        self.status, self.elements, self._text_chunks = response.status_code, [], []
        self.feed(response.text)
        self.text = " ".join("".join(self._text_chunks).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self._text_chunks.append(data)

    def get_attribute_values(self, attribute, **required_attributes):
        matches = (attrs for _, attrs in self.elements if required_attributes.items() <= attrs.items())
        return [attrs[attribute] for attrs in matches if attribute in attrs]


def run_cli(*arguments, expect=0):
    """Return the command's JSON output. Use a subprocess, because Playwright owns this thread's event
    loop.
    """
    command = [sys.executable, "-m", "firsthop", *map(str, arguments), "--json"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == expect, process
    return json.loads(process.stdout)


def resolve_identity(server, identity):
    """Return the first target of `identity`, or the `code` of the problem document."""
    body = httpx.post(server.url + "/resolve", json={"identity": identity}).json()
    return body.get("code") or body["entries"][0]["data"]


def _import_rows(server, command, rows):
    path = server.data.parent / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    run_cli(*command, path, "--data", server.data)


def import_bindings(server, *subjects):
    rows = [{"subject": s, "targetType": CARD, "targetUrl": "https://cards.example/a.json"} for s in subjects]
    _import_rows(server, ("bindings", "import"), rows)


def add_catalogue_entries(server, entries):
    _import_rows(server, ("catalogue", "add"), entries)


def create_token(server, name="operator"):
    return run_cli("token", "new", name, "--data", server.data)["token"]
