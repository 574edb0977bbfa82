"""Leases that assign each scheduled job to one node. A lease expires without heartbeats."""

from firsthop.store.database import Connection

# Time differences are absolute, so that setting the clock back does not stall a job.
_IS_AVAILABLE = "abs(? - finished_at) >= ? AND (holder IS NULL OR abs(? - heartbeat_at) >= ?)"


def is_due(
    connection: Connection, job: str, now: float, interval_seconds: float, lease_seconds: float
) -> bool:
    """Return whether `interval_seconds` have passed since `job` finished, and no node has its lease."""
    row = connection.fetch_one(
        f"SELECT {_IS_AVAILABLE} FROM jobs WHERE name = ?", (now, interval_seconds, now, lease_seconds, job)
    )
    return row is None or bool(row[0])


def acquire_lease(
    connection: Connection, job: str, holder: str, now: float, interval_seconds: float, lease_seconds: float
) -> bool:
    """Assign the lease to `holder` if `job` is due. Return whether it was acquired."""
    insert = "INSERT INTO jobs (name, finished_at, heartbeat_at) VALUES (?, 0, 0) ON CONFLICT DO NOTHING"
    connection.execute(insert, (job,))
    update = f"UPDATE jobs SET holder = ?, heartbeat_at = ? WHERE name = ? AND {_IS_AVAILABLE}"
    return (
        connection.execute(update, (holder, now, job, now, interval_seconds, now, lease_seconds)).rowcount
        == 1
    )


def renew_lease(connection: Connection, job: str, holder: str, now: float) -> bool:
    """Record a heartbeat. Return False if `holder` no longer has the lease."""
    update = "UPDATE jobs SET heartbeat_at = ? WHERE name = ? AND holder = ?"
    return connection.execute(update, (now, job, holder)).rowcount == 1


def release_lease(connection: Connection, job: str, holder: str, now: float) -> None:
    connection.execute(
        "UPDATE jobs SET holder = NULL, finished_at = ? WHERE name = ? AND holder = ?", (now, job, holder)
    )


def get_finish_times(connection: Connection) -> dict[str, float]:
    """Return the time at which each job last finished, successfully or not."""
    return dict(connection.fetch_all("SELECT name, finished_at FROM jobs ORDER BY name"))
