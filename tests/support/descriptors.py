"""Small descriptors of each kind, and signers for them that share no code with the verifier."""

import base64
import hashlib
import json

import jwt
import rfc8785
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from firsthop.descriptors.read import read_descriptor

A2A, CATALOG = "application/a2a-agent-card+json", "application/ai-catalog+json"
MCP = "application/mcp-server-card+json"


def parse_document(document):
    return read_descriptor(encode_document(document))


def encode_document(document):
    return document.encode() if isinstance(document, str) else json.dumps(document).encode()


def create_card(url="https://agent.bakery.example/a2a", **members):
    return {
        "name": "Orders",
        "description": "Takes orders for crème brûlée",
        "version": "1.0.0",
        "supportedInterfaces": [{"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}],
        "capabilities": {"streaming": False},
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
        "skills": [{"id": "order", "name": "Order", "description": "Order bread", "tags": ["food"]}],
    } | members


def create_v03_card(**members):
    old = create_card(url=None) | {"url": "https://agent.bakery.example/a2a", "protocolVersion": "0.3.0"}
    del old["supportedInterfaces"]
    return old | members


def create_server_card(url="https://tools.bakery.example/mcp", **members):
    return {
        "$schema": "https://static.modelcontextprotocol.io/schemas/v1/server-card.schema.json",
        "name": "example.bakery/tools",
        "version": "1.0.0",
        "description": "Bakery tools",
        "remotes": [{"type": "streamable-http", "url": url}],
    } | members


def create_facts(**members):
    return {
        "id": "orders",
        "agent_name": "urn:ai:domain:bakery.example:agent:orders",
        "label": "Orders",
        "description": "Takes orders",
        "version": "1",
        "provider": {"name": "Bakery", "url": "https://bakery.example"},
        "endpoints": {"static": ["https://agent.bakery.example/"]},
        "capabilities": {"modalities": ["text"]},
        "skills": [{"id": "order", "description": "Order bread"}],
    } | members


def create_catalog(*entries, **members):
    return {"specVersion": "0.9", "host": {"displayName": "Bakery"}, "entries": list(entries)} | members


def create_entry(name, content, type=A2A, **members):
    """`content` is a URL, or the artifact itself."""
    identifier = name if name.startswith("urn:") else f"urn:air:bakery.example:{name}"
    return {
        "identifier": identifier,
        "type": type,
        "url" if isinstance(content, str) else "data": content,
    } | members


def compute_digest(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def encode_base64url(content):
    return base64.urlsafe_b64encode(content).rstrip(b"=").decode()


class Signer:
    def __init__(self, algorithm="ES256", did="did:web:bakery.example"):
        self.algorithm, self.did, self.kid = algorithm, did, did + "#key-1"
        self.key = {
            "ES256": lambda: ec.generate_private_key(ec.SECP256R1()),
            "ES384": lambda: ec.generate_private_key(ec.SECP384R1()),
            "EdDSA": ed25519.Ed25519PrivateKey.generate,
        }.get(algorithm, lambda: rsa.generate_private_key(65537, 2048))()
        self.jwk = jwt.get_algorithm_by_name(algorithm).to_jwk(self.key.public_key(), as_dict=True)

    def sign_jws(self, payload, **header):
        encoded = encode_base64url(json.dumps({"alg": self.algorithm, "kid": self.kid} | header).encode())
        signed = f"{encoded}.{encode_base64url(payload)}"
        signature = jwt.get_algorithm_by_name(self.algorithm).sign(signed.encode(), self.key)
        return f"{signed}.{encode_base64url(signature)}"

    def sign_card(self, document, payload=None, **header):
        unsigned = {name: value for name, value in document.items() if name != "signatures"}
        protected, _, signature = self.sign_jws(payload or rfc8785.dumps(unsigned), **header).split(".")
        added = {"protected": protected, "signature": signature}
        return document | {"signatures": [*document.get("signatures", []), added]}

    def add_endorsement(self, document, kind, header=None, **details):
        details = {"signer": self.did, "profile": "did-web-v1", "issuedAt": "2026-01-01T00:00:00Z"} | details
        payload = rfc8785.dumps(document | {"signature": details})
        protected, _, signature = self.sign_jws(payload, **{"typ": kind} | (header or {})).split(".")
        return document | {"signature": details | {"jws": f"{protected}..{signature}"}}

    def create_manifest(self, entry, **details):
        subject = {name: entry[name] for name in ("identifier", "type", "digest", "version") if name in entry}
        return self.add_endorsement(
            {"contributor": self.did, "subject": subject}, "ai-catalog-trust-manifest+jws", **details
        )

    def issue_credential(self, **claims):
        return self.sign_jws(json.dumps({"iss": self.did} | claims).encode(), typ="JWT")

    def publish_did_document(self, site, relationship="assertionMethod", **members):
        method = {"id": "#key-1", "type": "JsonWebKey2020", "controller": self.did, "publicKeyJwk": self.jwk}
        document = {"id": self.did, "verificationMethod": [method | members], relationship: [self.kid]}
        site.put(f"https://{self.did.removeprefix('did:web:')}/.well-known/did.json", document)
