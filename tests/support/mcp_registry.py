"""Generated records of the MCP Registry API, and a registry that serves them as the official one does."""

import json
from bisect import bisect_right
from urllib.parse import parse_qsl, urlsplit

from firsthop.demo.sandbox.site import SiteResponse

OFFICIAL = "io.modelcontextprotocol.registry/official"
REGISTRY_URL = "https://registry.example"
_TOPICS = ["weather", "invoice", "calendar", "database", "translation", "payment", "browser"]


def create_record(
    name, version="1.0.0", *, status="active", is_latest=True, day=1, microsecond=123456, **members
):
    """Return a record that was published and updated on `day` of January 2026."""
    time = f"2026-01-{day:02}T09:00:00.{microsecond:06}Z"
    server = {
        "$schema": "https://static.modelcontextprotocol.io/schemas/2025-12-11/server.schema.json",
        "name": name,
        "description": f"Tools of {name}",
        "version": version,
        "remotes": [{"type": "streamable-http", "url": f"https://mcp.example/{name}"}],
    }
    official = {"status": status, "publishedAt": time, "updatedAt": time, "isLatest": is_latest}
    return {"server": server | members, "_meta": {OFFICIAL: official}}


def generate_records(server_count, version_count):
    """Yield `version_count` records of `server_count` servers, about 1.1 KB each."""
    for number in range(server_count):
        topic = _TOPICS[number % len(_TOPICS)]
        last_patch = (version_count + number) // server_count - 1
        for patch in range(last_patch + 1):
            variables = [
                {
                    "name": f"{topic.upper()}_{suffix}",
                    "description": f"The {topic} service's {suffix}",
                    "isRequired": True,
                }
                for suffix in ("API_KEY", "ACCOUNT", "REGION")
            ]
            package = {
                "registryType": "npm",
                "identifier": f"@team{number}/{topic}-mcp",
                "version": f"1.0.{patch}",
                "transport": {"type": "stdio"},
                "environmentVariables": variables,
            }
            yield create_record(
                f"example.team{number}/{topic}",
                f"1.0.{patch}",
                is_latest=patch == last_patch,
                day=1 + patch,
                microsecond=number * 30,
                description=f"Search, read and update the {topic} records of project{number}",
                repository={"url": f"https://git.example/team{number}/{topic}", "source": "gitlab"},
                packages=[package],
            )


class RegistrySimulator:
    """Serves `records` on the sandbox's site. `failures` maps a request's number to its response."""

    def __init__(self, sandbox, records=(), url=REGISTRY_URL, page_size=100):
        self.url, self.page_size, self.records, self.failures, self.queries = url, page_size, {}, {}, []
        self.put_records(*records)
        sandbox.site.set_handler(url + "/v0.1/servers", self._list_servers)

    def put_records(self, *records):
        for record in records:
            key = f"{record['server']['name']}:{record['server']['version']}"
            self.records[key] = record["_meta"][OFFICIAL]["updatedAt"], json.dumps(record)
        self._keys = sorted(self.records)

    def _list_servers(self, request):
        query = dict(parse_qsl(urlsplit(request.url).query))
        self.queries.append(query)
        if failure := self.failures.get(len(self.queries)):
            return failure
        since, items, metadata = query.get("updated_since", "").removesuffix("Z"), [], {}
        for key in self._keys[bisect_right(self._keys, query.get("cursor", "")) :]:
            if key in self.records and self.records[key][0] > since:
                items.append(self.records[key][1])
                if len(items) == self.page_size:
                    metadata["nextCursor"] = key
                    break
        return SiteResponse(f'{{"servers":[{",".join(items)}],"metadata":{json.dumps(metadata)}}}')
