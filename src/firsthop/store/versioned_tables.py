"""The tables that a StagedWrite can modify.

Each has the columns `created_in` and `deleted_in`, which hold generation numbers and are indexed if the
table is large. Its primary key ends with `created_in`. A view selects the rows of the committed generation.
"""

from firsthop.store.table import Table


class VersionedTable:
    """The SQL statements for one multi-version table.

    Args:
        name: The name of the table, not of its view.
        key_columns: The columns that identify a row in the view, separated by whitespace.
        value_columns: The other columns of the view. A row is its key followed by these.
        purge_row_count: The number of rows that one short transaction can delete.
    """

    def __init__(self, name: str, key_columns: str, value_columns: str, purge_row_count: int = 1000) -> None:
        self.purge_row_count = purge_row_count
        key_condition = " AND ".join(f"{column} = ?" for column in key_columns.split())
        self.insert = Table(name, f"created_in {key_columns} {value_columns}").insert
        self.mark_deleted = f"UPDATE {name} SET deleted_in = ? WHERE {key_condition} AND deleted_in IS NULL"
        self.select_version_keys = Table(name, f"{key_columns} created_in").select
        self.delete_version = f"DELETE FROM {name} WHERE {key_condition} AND created_in = ?"
        self.restore_version = f"UPDATE {name} SET deleted_in = NULL WHERE {key_condition} AND created_in = ?"


ENTRIES = VersionedTable("catalogue_entry_versions", "origin entry_id", "position digest source body")
BLOCKS = VersionedTable("catalogue_block_versions", "position", "deflated", purge_row_count=8)
RECORDS = VersionedTable("catalogue_record_versions", "record_id source version_id", "digest body")
SERVERS = VersionedTable(
    "catalogue_server_versions",
    "origin server_id",
    "digest precedence source record_id registry_name entry_id changed_ms entry_ids",
)
RELEASES = VersionedTable(
    "mcp_release_versions",
    "name version origin server_id",
    "state is_latest precedence published_ms changed_ms digest body",
)

VERSIONED_TABLES = (ENTRIES, BLOCKS, RECORDS, SERVERS, RELEASES)
"""Every versioned table. A table that is missing here would keep the rows of an aborted write."""
