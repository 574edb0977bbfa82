"""A DNS server that is authoritative for every name."""

import asyncio
from contextlib import closing, suppress
from typing import Any

import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.rdata
import dns.rdataclass
import dns.rdatatype
import dns.rrset
from dns.rdtypes.ANY.TXT import TXT

_TTL = 60


class Zone(asyncio.DatagramProtocol):
    """Serves configured records over UDP and TCP, and records the queries."""

    def __init__(self) -> None:
        self.queries: list[tuple[str, str]] = []
        """The name and record type of each query."""
        self.authenticated = False
        """Whether answers carry the AD bit."""
        self._records: dict[tuple[dns.name.Name, int], list[dns.rdata.Rdata]] = {}
        self._failures: dict[dns.name.Name, str | int | None] = {}

    def put(self, name: str, type: str, *values: str) -> None:
        """Replace the records of one `type`. A TXT value is unquoted; others use zone file syntax."""
        owner, record_type = dns.name.from_text(name), dns.rdatatype.from_text(type)
        self._failures.pop(owner, None)
        self._records[owner, record_type] = [_create_record(record_type, value) for value in values]

    def remove(self, name: str, type: str | None = None) -> None:
        """Remove the records of `type` at `name`, or all its records if `type` is None."""
        owner = dns.name.from_text(name)
        self._failures.pop(owner, None)
        for key in list(self._records):
            if key[0] == owner and (type is None or key[1] == dns.rdatatype.from_text(type)):
                del self._records[key]

    def set_failure(self, name: str, rcode: str | int | None = "SERVFAIL") -> None:
        """Respond to `name` with `rcode` until the next `put` or `remove`. None drops the query."""
        self._failures[dns.name.from_text(name)] = rcode

    def connection_made(self, transport: Any) -> None:
        self._datagrams = transport

    def datagram_received(self, data: bytes, address: Any) -> None:
        if response := self._create_response(dns.message.from_wire(data)):
            size = max(response.request_payload, 512)
            self._datagrams.sendto(response.to_wire(max_size=size, prefer_truncation=True), address)

    async def handle_stream(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Respond to one query on a TCP connection."""
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            length = int.from_bytes(await reader.readexactly(2))
            if response := self._create_response(dns.message.from_wire(await reader.readexactly(length))):
                writer.write(response.to_wire(max_size=65535, prepend_length=True))

    def _create_response(self, query: dns.message.Message) -> dns.message.Message | None:
        name, record_type = query.question[0].name, query.question[0].rdtype
        self.queries.append((name.to_text(omit_final_dot=True), dns.rdatatype.to_text(record_type)))
        response = dns.message.make_response(query, recursion_available=True)
        if name in self._failures:
            rcode = self._failures[name]
            if rcode is None:
                return None
            response.set_rcode(dns.rcode.Rcode.make(rcode))
        elif records := self._records.get((name, record_type)):
            response.answer.append(dns.rrset.from_rdata_list(name, _TTL, records))
        elif not any(owner.is_subdomain(name) for owner, _ in list(self._records)):
            response.set_rcode(dns.rcode.NXDOMAIN)
        if self.authenticated:
            response.flags |= dns.flags.AD
        return response


def _create_record(record_type: dns.rdatatype.RdataType, value: str) -> dns.rdata.Rdata:
    if record_type != dns.rdatatype.TXT:
        return dns.rdata.from_text("IN", record_type, value, origin=dns.name.root, relativize=False)
    text = value.encode()
    strings = [text[start : start + 255] for start in range(0, len(text) or 1, 255)]
    return TXT(dns.rdataclass.IN, record_type, strings)
