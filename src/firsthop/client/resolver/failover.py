"""Failover between the hosts of one index: its own URL and those of its replicas."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from firsthop.client.resolver.cache import cancel_task
from firsthop.client.resolver.config import IndexConfig, ResolverContext
from firsthop.client.resolver.http import RegistryHttpClient
from firsthop.core.errors import Problem, Reason, Unavailable


class HostFailover:
    """Runs read-only operations on the first host of `index` that completes them."""

    def __init__(self, index: IndexConfig, context: ResolverContext) -> None:
        self._hosts = [RegistryHttpClient(index, context, url) for url in (index.url, *index.replicas)]
        self.index_host = self._preferred_host = self._hosts[0]
        # Every host is tried within fallback_timeout, which is the shortest timeout of any caller.
        self._hedge_seconds = context.fallback_timeout / len(self._hosts)

    async def run_operation[T](self, operation: Callable[[RegistryHttpClient], Coroutine[Any, Any, T]]) -> T:
        """Return the first result of `operation(host)`, starting with the host that last succeeded.

        The next host is tried when one fails or is slow; a slow one keeps running. Raises an error that no
        other host could change at once, and otherwise as `_combine_errors` describes.
        """
        if len(self._hosts) == 1:
            return await operation(self.index_host)
        remaining_hosts = sorted(self._hosts, key=lambda host: host is not self._preferred_host)
        hosts_by_task: dict[asyncio.Task[T], RegistryHttpClient] = {}
        errors: dict[RegistryHttpClient, Problem] = {}
        try:
            while remaining_hosts or hosts_by_task:
                if remaining_hosts:
                    host = remaining_hosts.pop(0)
                    hosts_by_task[asyncio.create_task(operation(host))] = host
                done_tasks, _ = await asyncio.wait(
                    hosts_by_task,
                    timeout=self._hedge_seconds if remaining_hosts else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                for task in done_tasks:
                    host = hosts_by_task.pop(task)
                    try:
                        result = task.result()
                    except Problem as error:
                        if not _is_host_failure(error):
                            raise
                        errors[host] = error
                    else:
                        self._preferred_host = host
                        return result
        finally:
            for task in hosts_by_task:
                cancel_task(task)
        raise self._combine_errors(errors)

    def _combine_errors(self, errors: dict[RegistryHttpClient, Problem]) -> Problem:
        """Return Unavailable with every host's cause. Only the index's own URL can prove a rollback."""
        index_error = errors[self.index_host]
        if index_error.reason == Reason.ROLLBACK:
            return index_error
        causes = [index_error.detail]
        for host in self._hosts[1:]:
            cause = "it is behind" if errors[host].reason == Reason.ROLLBACK else errors[host].detail
            causes.append(f"replica {host.base_url}: {cause}")
        return Unavailable("; ".join(causes), reason=index_error.reason, **index_error.members)


def _is_host_failure(error: Problem) -> bool:
    return isinstance(error, Unavailable) or type(error) is Problem or error.reason == Reason.ROLLBACK
