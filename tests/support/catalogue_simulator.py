"""An index on the sandbox's web host whose discovery document and catalogue a test controls.

Its signer follows the draft using the standard library's JSON, and shares no code with ours.
"""

import base64
import hashlib
import json
import time

from firsthop.core.formatting import format_time
from firsthop.core.keys import PrivateKey
from firsthop.demo.sandbox import SiteResponse

DISCOVERY_PATHS = {"capabilities": "/.well-known/agent-marketplace", "tools": "/.well-known/ai-market.json"}


def create_entry(name="translate", **members):
    return {"name": name, "description": f"Does {name}.", "input_schema": {"type": "object"}} | members


def compute_sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def create_signature(key, document, entries_text=None):
    """Return the signature object for `document`. `entries_text` overrides the serialized entries."""
    array = document.get("tools", document.get("capabilities"))
    serialized = (
        json.dumps(value, sort_keys=True, ensure_ascii=False) for value in (array, document.get("by_hub", {}))
    )
    tools, by_hub = serialized
    message = (
        f"capabilities_count:{document.get('capabilities_count', 0)}|"
        f"generated_at:{document.get('generated_at', '')}|"
        f"protocol_version:{document.get('protocol_version', 'v1')}|"
        f"tools_hash:{compute_sha256(entries_text or tools)}|by_hub_hash:{compute_sha256(by_hub)}"
    )
    value = base64.b64encode(key.sign(message.encode())).decode()
    return {"algorithm": "ed25519", "public_key": key.public.base64, "value": value}


def create_signed_catalogue(key, entries, array="capabilities", **members):
    """Return a signed catalogue. `members` are added or overridden before signing."""
    document = {"protocol_version": "v2", "generated_at": format_time(time.time()), array: entries} | members
    return document | {"signature": create_signature(key, document)}


class CatalogueSimulator:
    """Serves valid documents until a test sets `discovery` or `catalogue` to a dict, bytes or
    SiteResponse.
    """

    def __init__(self, sandbox, url="https://hub.example", entries=None, *, array="capabilities", etags=True):
        self.url, self.key = url, PrivateKey.generate()
        self.entries = [create_entry()] if entries is None else entries
        self.statuses = []
        """A ("discovery" or "catalogue", HTTP status) pair for each response."""
        self._array, self._etags = array, etags
        self.sign_documents()
        sandbox.site.set_handler(
            url + DISCOVERY_PATHS[array], lambda request: self._handle_request("discovery", request)
        )
        sandbox.site.set_handler(
            url + "/catalogue", lambda request: self._handle_request("catalogue", request)
        )

    def sign_documents(self, timestamp=None, **members):
        """Rebuild both documents from `key` and `entries`, with the Unix time `timestamp`."""
        members = {"generated_at": format_time(time.time() if timestamp is None else timestamp)} | members
        self.catalogue = create_signed_catalogue(self.key, self.entries, self._array, **members)
        self.discovery = {
            "name": "Hub",
            "protocol_versions": ["v2"],
            "signer_public_key": self.key.public.base64,
        }
        if self._array == "tools":
            self.discovery["manifest_url"] = self.url + "/catalogue"
        else:
            self.discovery |= {
                "catalogue_url": self.url + "/catalogue",
                "signature_profile": "ed25519-pipe-2",
            }

    def rotate_key(self, timestamp=None):
        self.key = PrivateKey.generate()
        self.sign_documents(timestamp)

    def _handle_request(self, name, request):
        response = getattr(self, name)
        if not isinstance(response, SiteResponse):
            body = response if isinstance(response, bytes) else json.dumps(response).encode()
            etag = f'"{hashlib.sha256(body).hexdigest()}"'
            if self._etags and request.headers.get("If-None-Match") == etag:
                response = SiteResponse(b"", 304)
            else:
                response = SiteResponse(body, headers={"ETag": etag} if self._etags else None)
        self.statuses.append((name, response.status))
        return response
