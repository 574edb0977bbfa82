"""DNS-AID lookups: an agent's SVCB record, and a domain's index in SVCB or TXT form."""

import re
from collections.abc import Iterable

import msgspec

from firsthop.client.tracing import TraceSpan
from firsthop.core.errors import MalformedRequest, NotFound, Reason, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.keys import decode_base64url
from firsthop.core.subjects import Subject, get_registered_domain
from firsthop.core.urls import normalize_host_name, parse_origin
from firsthop.net.dns import DnsAnswer, DnsClient, SvcbRecord

CAP_KEY, CAP_SHA256_KEY, BAP_KEY, WELL_KNOWN_KEY = 65400, 65401, 65402, 65409
_SUPPORTED_KEYS = {
    1,
    2,
    3,
    4,
    6,
    CAP_KEY,
    CAP_SHA256_KEY,
    BAP_KEY,
    WELL_KNOWN_KEY,
}  # 1 to 6: RFC 9460, except ECH
_MAX_ALIASES = 4
_MAX_SERVICE_RECORDS = 8
_LABEL_PATTERN = re.compile("[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?")
_PROTOCOL_PATTERN = re.compile("a2a|mcp|https")
_TXT_PARAMETER_PATTERN = re.compile(r"dnsaid_key(\d{1,5})=(.*)")
_PATH_PATTERN = re.compile(r"/?[\w.~-]+(?:/[\w.~-]+)*", re.ASCII)


class ServiceRecord(msgspec.Struct, frozen=True):
    """A validated SVCB record. `authenticated` is true if DNSSEC validated it and every alias before it."""

    origin: str
    protocol: str
    descriptor_url: str | None
    digest: str | None
    authenticated: bool
    ttl: float


def parse_dns_uri(uri: str) -> str:
    """Return the DNS name in the dns: URI `uri`."""
    return uri[len("dns:") :].partition("?")[0].lower().removesuffix(".")


def get_agent_label(subject: Subject) -> str:
    """Return the DNS label of the agent name `subject`, or an empty string if it has none."""
    # A name with a dot is not a label: it would address an agent of a subdomain.
    name = subject.name.rpartition("@")[0]
    return name if subject.type == "agent-name" and _LABEL_PATTERN.fullmatch(name) else ""


def get_agent_record_names(subject: Subject, domain: str) -> list[str]:
    """Return the DNS names under `domain` of the SVCB record of `subject` and of its optional alias."""
    label = get_agent_label(subject)
    return [f"{label}.{domain}", f"{label}._agents.{domain}"] if label else []


def get_scope_domain(name: str, expected_domain: str | None) -> str:
    """Return the domain within which the records at `name` may point without DNSSEC."""
    if "_agents." in name:
        return name.partition("_agents.")[2]
    if expected_domain and is_within_domain(name, expected_domain):
        return expected_domain
    return get_registered_domain(name)


async def lookup_agent_list(dns: DnsClient, name: str) -> tuple[dict[str, str], float]:
    """Return the protocol of each agent in the TXT index at `name`, and the TTL. Raises NotFound."""
    answer = await _query_txt(dns, name)
    items = (
        item.strip().partition(":")
        for record in answer.records
        if record.startswith("agents=")
        for item in record.removeprefix("agents=").lower().split(",")
    )
    protocol_by_agent = {
        agent: protocol
        for agent, _, protocol in items
        if _LABEL_PATTERN.fullmatch(agent) and _LABEL_PATTERN.fullmatch(protocol)
    }
    if not protocol_by_agent:
        raise NotFound(f"no agents are listed in TXT at {name}")
    return protocol_by_agent, answer.ttl


async def lookup_services(
    dns: DnsClient, name: str, domain: str, well_known: str = ""
) -> list[ServiceRecord]:
    """Return the usable SVCB records at `name` whose path ends in `well_known`, by priority.

    Aliases are followed. A record that is invalid, or points outside `domain` without DNSSEC, is not usable.
    Raises NotFound if none is usable.
    """
    authenticated, ttl = True, float("inf")
    for _ in range(_MAX_ALIASES):
        with TraceSpan("SVCB", name) as span:
            answer = await dns.query_svcb(name)
            span.outcome = "found" if answer.records else "none"
        authenticated, ttl = authenticated and answer.authenticated, min(ttl, answer.ttl)
        records = [record for record in answer.records if _is_usable(record, well_known)]
        record = next(iter(records), None)
        if record is None or not (record.priority or record.target):
            raise NotFound(f"no usable SVCB record at {name}")
        if record.priority:
            return await _parse_service_records(dns, name, records, domain, authenticated, ttl)
        _check_scope(record.target, domain, name, authenticated)
        name = record.target
    raise NotFound(f"more than {_MAX_ALIASES} SVCB aliases lead to {name}")


def _is_usable(record: SvcbRecord, well_known: str) -> bool:
    path = record.params.get(WELL_KNOWN_KEY, b"")
    return _SUPPORTED_KEYS.issuperset(record.mandatory) and (
        not record.priority or path.endswith(well_known.encode())
    )


async def _parse_service_records(
    dns: DnsClient, name: str, records: list[SvcbRecord], domain: str, authenticated: bool, ttl: float
) -> list[ServiceRecord]:
    services, errors = [], []
    for record in records[:_MAX_SERVICE_RECORDS]:
        try:
            services.append(await _parse_service_record(dns, name, record, domain, authenticated, ttl))
        except NotFound as error:
            errors.append(error)
        except Unverifiable:
            if not services:
                raise
            break
    if not services:
        raise errors[0]
    return services


async def _parse_service_record(
    dns: DnsClient, name: str, record: SvcbRecord, domain: str, authenticated: bool, ttl: float
) -> ServiceRecord:
    params = {key: value.decode(errors="replace") for key, value in record.params.items() if key >= CAP_KEY}
    if not params and not name.startswith("_index."):
        # If a DNS provider rejects private-use SVCB keys, publishers write them as TXT records.
        txt_records = (await _query_txt(dns, name)).records
        matches = map(_TXT_PARAMETER_PATTERN.fullmatch, txt_records)
        params = {int(match[1]): match[2] for match in matches if match}
    try:
        host = normalize_host_name(record.target or name)
        origin = f"https://{host}" + (f":{record.port}" if record.port not in (None, 443) else "")
        url = _build_descriptor_url(origin, params)
        for target_host in {host, parse_origin(url or origin)[1]}:
            _check_scope(target_host, domain, name, authenticated)
    except MalformedRequest as error:
        raise NotFound(f"the SVCB record at {name} is invalid: {error.detail}") from None
    protocol = _select_protocol([params.get(BAP_KEY, ""), *record.alpn])
    return ServiceRecord(origin, protocol, url, _parse_digest(params, name), authenticated, ttl)


async def _query_txt(dns: DnsClient, name: str) -> DnsAnswer[str]:
    with TraceSpan("TXT", name) as span:
        answer = await dns.query_txt(name)
        span.outcome = "found" if answer.records else "none"
        return answer


def _select_protocol(values: Iterable[str]) -> str:
    return next((match[0] for value in values if (match := _PROTOCOL_PATTERN.match(value.lower()))), "")


def _build_descriptor_url(origin: str, params: dict[int, str]) -> str | None:
    if params.get(CAP_KEY, "").lower().startswith("https://"):
        return params[CAP_KEY]
    path = params.get(WELL_KNOWN_KEY)
    if path is None:
        return None
    if not _PATH_PATTERN.fullmatch(path) or ".." in path:
        raise MalformedRequest(f"{format_truncated_repr(path)} is not a well-known path")
    return origin + (path if path.startswith("/") else f"/.well-known/{path}")


def _parse_digest(params: dict[int, str], name: str) -> str | None:
    if CAP_SHA256_KEY not in params:
        return None
    try:
        return "sha256:" + decode_base64url(params[CAP_SHA256_KEY].rstrip("=")).hex()
    except ValueError:
        raise Unverifiable(f"cap-sha256 at {name} is not base64url", reason=Reason.BAD_DIGEST) from None


def _check_scope(host: str, domain: str, name: str, authenticated: bool) -> None:
    if not authenticated and not is_within_domain(host, domain):
        raise NotFound(
            f"the SVCB record at {name} points outside {domain}, to {format_truncated_repr(host)}, "
            "and is not validated by DNSSEC",
            reason=Reason.OFF_DOMAIN,
        )


def is_within_domain(host: str, domain: str) -> bool:
    """Return whether `host` is `domain` or a subdomain. One under a separate public suffix is neither."""
    return f".{host}".endswith(f".{domain}") and get_registered_domain(host) == get_registered_domain(domain)
