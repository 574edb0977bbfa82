"""What `firsthop search` shows of an entry that cannot simply be called."""

import json

from firsthop.demo.index_process import IndexProcess


def test_unsafe_url_package_and_invalid_schema_are_shown(cli, new_data, tmp_path):
    package = {"registryType": "npm", "identifier": "oven", "version": "1.0.0"}
    rows = [
        {"name": "local", "invoke_url": "http://127.0.0.1:8081/mcp"},
        {"name": "example.bakery/oven", "version": "1.0.0", "packages": [package]},
        {"name": "invalid", "inputSchema": {"type": "text"}},
    ]
    data = new_data()
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    cli("catalogue", "add", tmp_path / "rows.json", "--data", data)
    with IndexProcess(data) as server:
        output = cli("search", "--index", server.url).out
    assert "unsafe  http://127.0.0.1:8081/mcp: this URL is on loopback" in output
    assert "package npm oven 1.0.0" in output and "its input schema is invalid" in output
    assert "  call " not in output and "verified" not in output
