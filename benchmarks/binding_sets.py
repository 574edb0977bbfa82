"""Indexes populated with synthetic bindings, and the wrk scripts that resolve them."""

import json
import shutil

from benchmarks.harness import measure_command

CARD_TYPE = "application/a2a-agent-card+json"
PUBLIC_URL = "https://index.example"


def format_identity(number):
    """Return a domain for an even `number`, else an agent name. `_IDENTITY_SCRIPT` is the same in Lua."""
    return f"agent{number}@org{number - 1}.example" if number % 2 else f"org{number}.example"


_IDENTITY_SCRIPT = """
local function identity(n)
  if n % 2 == 1 then return string.format("agent%d@org%d.example", n, n - 1) end
  return string.format("org%d.example", n)
end
math.randomseed(os.time())
"""


def build_resolve_script(count, start=0, step=1):
    """Return a wrk script that resolves one of `count` identities, numbered from `start` by `step`."""
    return f"""{_IDENTITY_SCRIPT}
local headers = {{["Content-Type"] = "application/json"}}
request = function()
  local name = identity({start} + {step} * math.random(0, {count - 1}))
  return wrk.format("POST", nil, headers, '{{"identity":"' .. name .. '"}}')
end"""


def build_locator_script(count):
    """Return a wrk script that resolves random domains through the nanda-index-v2 API."""
    path = "/api/v1/resolve?locator=urn:ai:domain:org%d.example"
    return f"""math.randomseed(os.time())
request = function()
  return wrk.format("GET", string.format("{path}", 2 * math.random(0, {count // 2 - 1})))
end"""


def write_import_file(path, count, start=0):
    with path.open("w") as file:
        if path.suffix == ".csv":
            file.write("subject,targetType,targetUrl,subjectType\n")
        for number in range(start, start + count):
            row = {
                "subject": format_identity(number),
                "targetType": CARD_TYPE,
                "targetUrl": f"https://cards.agenthost.example/org{number}/agent-card.json",
                "subjectType": "agent-name" if number % 2 else "domain",
            }
            file.write((",".join(row.values()) if path.suffix == ".csv" else json.dumps(row)) + "\n")
    return path


def get_populated_index(bench, count):
    """Return a cached SQLite index of `count` bindings, and the seconds and megabytes of its import."""
    data_directory = bench.work_directory / f"bindings-{count}"
    timing_file = data_directory / "import.json"
    if not timing_file.exists():
        shutil.rmtree(data_directory, ignore_errors=True)
        import_file = write_import_file(bench.create_scratch_directory() / "rows.jsonl", count)
        timing_file.write_text(
            json.dumps(
                measure_command(
                    "bindings", "import", import_file, "--data", data_directory, "--public-url", PUBLIC_URL
                )
            )
        )
    return data_directory, *json.loads(timing_file.read_text())
