"""Entries that release 0.1.0 stored keep their IDs, and gain the members that it dropped."""

import json

from tests.support.descriptors import create_card, create_catalog, create_entry, create_server_card


def test_entries_keep_their_ids_when_their_files_are_added_again(
    old_release, new_release, new_data, tmp_path
):
    interface = {"url": "https://agents.example/a2a", "protocolBinding": "JSONRPC", "tenant": "acme"}
    documents = {
        "tenant": create_card(supportedInterfaces=[interface]),
        "invoke_url": [create_server_card()],
        "tags": create_catalog(create_entry("agent:pat", "https://bakery.example/pat.json", tags=["rye"])),
    }
    options, rows_by_release = ("--data", new_data()), []
    for release in (old_release, new_release, new_release):
        for name, document in documents.items():
            (tmp_path / name).write_text(json.dumps(document))
            release.run_command("catalogue", "add", tmp_path / name, *options, home=tmp_path)
        rows_by_release.append(release.run_command("catalogue", "list", *options, home=tmp_path)["entries"])
        release.close()
    old_rows, new_rows, repeated_rows = rows_by_release
    assert [row["id"] for row in new_rows] == [row["id"] for row in old_rows] and repeated_rows == new_rows
    for member, old_row, new_row in zip(documents, old_rows, new_rows, strict=True):
        assert member not in old_row["entry"] and new_row["entry"][member]
