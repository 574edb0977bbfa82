"""Fuzz targets for firsthop's parsers. Each accepts arbitrary bytes, and may raise only a Problem.

python -m tests.fuzz.targets TARGET CORPUS_DIRECTORY [libFuzzer's options, such as -max_total_time=600]
"""

import asyncio
import io
import json
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

if __name__ == "__main__":
    import atheris

    instrumented = atheris.instrument_imports(include=["firsthop"])
else:
    instrumented = nullcontext()

with instrumented:
    from firsthop.core import (
        catalogue,
        catalogue_signature,
        discovery,
        jws,
        statements,
        subjects,
        transparency_log,
        urls,
    )
    from firsthop.core.catalogue_signature import sign_catalogue_header
    from firsthop.core.errors import Problem
    from firsthop.core.keys import PrivateKey
    from firsthop.core.limits import DEFAULT_LIMITS
    from firsthop.descriptors.read import read_descriptor
    from firsthop.evidence import domain
    from firsthop.evidence.model import Grant
    from firsthop.index.catalogue.document_reader import DocumentReader
    from firsthop.index.registry import import_parser

KEY = PrivateKey(bytes(32))
SEEDS = {}


def register_target(*seeds):
    """Register a fuzz target. `seeds` are valid inputs, which form the initial corpus."""

    def register_function(function):
        SEEDS[function] = [seed if isinstance(seed, bytes) else seed.encode() for seed in seeds]
        return function

    return register_function


def decode_text(data):
    return data.decode(errors="surrogateescape")


@register_target(
    "Bäckerei.example.",
    "orders@moon-bakery.example",
    "mailto:john+a@example.net",
    "https://shop.example/a/../b%7e?q#f",
    "urn:air:acme.example:billing:v2",
    "urn:ai:domain:acme.example:agent:a",
    "did:web:acme.example%3A8443:a",
    KEY.public.did,
    "github:Owner/repo",
    "spiffe://prod.example/api",
)
def fuzz_subject(data):
    parsed = subjects.parse_subject(decode_text(data))
    reparsed = subjects.parse_subject(parsed.name, parsed.type)
    assert (reparsed.name, reparsed.type) == (parsed.name, parsed.type)
    assert b"\0" not in parsed.name.encode()
    assert parsed.anchor


@register_target("https://Index.example:443/a/./b/?q=%7e#f", "http://[::1]:8420/", "https://127.0.0.1/ü")
def fuzz_url(data):
    with suppress(Problem):
        urls.normalize_index_url(decode_text(data))
    normalized = urls.normalize_url(decode_text(data))
    assert urls.normalize_url(normalized) == normalized
    assert urls.parse_origin(normalized) == urls.parse_origin(decode_text(data))


STATEMENT = json.dumps(
    {
        "action": "publish",
        "index": "https://index.example",
        "issuedAt": "2027-01-31T09:00:00Z",
        "expiresAt": "2028-01-31T09:00:00+01:00",
        "sequence": 1,
        "subject": "a.example",
        "successor": "b.example",
        "targetType": "application/a2a-agent-card+json",
        "targetUrl": "https://a.example/card",
        "delegate": KEY.public.did,
    }
)
TOKEN = jws.sign_payload(KEY, statements.STATEMENT_TYP, STATEMENT.encode())


@register_target(STATEMENT)
def fuzz_statement(data):
    statements.verify_statement(jws.sign_payload(KEY, statements.STATEMENT_TYP, data))


@register_target(TOKEN)
def fuzz_compact_jws(data):
    statements.verify_statement(decode_text(data))
    assert decode_text(data) == TOKEN


CHECKPOINT = transparency_log.Checkpoint("index.example/log", 70_000, bytes(32))


@register_target(transparency_log.sign_checkpoint(CHECKPOINT, [KEY, PrivateKey(b"1" * 32)]))
def fuzz_note(data):
    assert transparency_log.verify_checkpoint(decode_text(data), KEY.public) == CHECKPOINT


@register_target("tile/0/x001/x234/067.p/8", "tile/entries/000")
def fuzz_tile_path(data):
    tile, entries = transparency_log.parse_tile_path(decode_text(data))
    assert tile.format_path(entries=entries) == decode_text(data)


GRANT = Grant(KEY.public.did, "https://index.example", 3)


@register_target(domain.format_proof_file([GRANT]))
def fuzz_proof_file(data):
    domain.parse_proof_file(data)


@register_target(domain.format_txt_record(GRANT))
def fuzz_proof_txt(data):
    domain.parse_txt_records(data.decode(errors="replace").split("\n"))


ENTRIES = [{"capability_id": "a@v1", "name": "ä", "description": "", "price": 0.5, "input_schema": {}}]
DIGEST = catalogue_signature.compute_json_digest(
    json.dumps(ENTRIES).encode(),
    64,
    catalogue_signature.NumberFormatter(catalogue_signature.format_number_for_signing),
)


@register_target(
    json.dumps(sign_catalogue_header([KEY], 1, "2027-01-31T09:00:00Z", DIGEST) | {"tools": ENTRIES})
)
def fuzz_signed_catalogue(data):
    catalogue.verify_catalogue(data, KEY.public)
    document = json.loads(data)
    assert document.get("tools", document.get("capabilities")) == ENTRIES


@register_target(
    json.dumps(
        {
            "name": "index",
            "protocol_versions": ["v2"],
            "manifest_url": "https://index.example/catalogue",
            "signer_public_key": KEY.public.base64,
            "peers": ["https://a.example", {"url": "https://b.example"}],
        }
    )
)
def fuzz_discovery_document(data):
    discovery.parse_discovery(data)


@register_target(
    '{"name": "a", "url": "https://a.example", "protocolVersion": "0.3.0", "skills": [{"id": "s"}]}',
    '{"specVersion": "1.0", "entries": [{"identifier": "urn:air:a.example:b", "type": "a/b", "url": "/c"}]}',
    '{"name": "example.a/b", "version": "1", "remotes": [{"type": "sse", "url": "https://a.example"}]}',
    '{"id": "did:web:a.example", "verificationMethod": [], "service": [{"serviceEndpoint": "https://a"}]}',
)
def fuzz_descriptor(data):
    read_descriptor(data)


@register_target(
    'subject;targetType;targetUrl;ttl\r\na.example;a/b;"https://a.example/c";60\r\n',
    '{"subject": "a.example", "targetType": "a/b", "targetUrl": "https://a.example", "method": "gateway"}\n',
    '[{"org_id": "a", "domain": "a.example", "registry_url": "https://a.example", "ttl_seconds": 60}]',
)
def fuzz_binding_rows(data):
    list(
        import_parser.parse_import_file(
            io.StringIO(data.decode(errors="replace"), newline=""), DEFAULT_LIMITS
        )
    )


@register_target(json.dumps(ENTRIES), '{"name": "a", "inputSchema": {"maximum": 1e3}}\n{"name": "b"}\n')
def fuzz_catalogue_rows(data):
    reader = DocumentReader(DEFAULT_LIMITS)
    reader.add_body(data)
    asyncio.run(reader.finish_source())


def main(name, corpus_directory, *options):
    function = next(function for function in SEEDS if function.__name__ == name)
    Path(corpus_directory).mkdir(exist_ok=True)
    for seed_index, seed in enumerate(SEEDS[function]):
        Path(corpus_directory, f"seed{seed_index}").write_bytes(seed)

    def run_input(data):
        with suppress(Problem):
            function(data)

    atheris.Setup(
        [sys.argv[0], corpus_directory, f"-artifact_prefix={corpus_directory}/", "-timeout=20", *options],
        run_input,
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
