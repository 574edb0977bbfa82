"""Script for the hub's interpreter: serves a hub on loopback, or validates documents with the hub's code."""

import json
import sys
from pathlib import Path


def run_server(port, entries_file):
    import uvicorn
    from aimarket_hub.api import create_app
    from aimarket_hub.config import HubConfig
    from aimarket_hub.database import HubDatabase
    from aimarket_hub.models import Capability

    config = HubConfig()
    database = HubDatabase(config.db_path)
    for entry_index, entry in enumerate(json.loads(Path(entries_file).read_bytes())):
        identity = {"capability_id": entry["name"], "product_id": entry.get("server", "tools")}
        # The hub lists only entries with an invoke_url. No request is sent to it.
        endpoint = {"invoke_url": f"{config.hub_url}/provider/{entry_index}", "trust_score": 0.5}
        known_members = {
            name: value for name, value in entry.items() if name in Capability.__dataclass_fields__
        }
        database.upsert_capability(Capability(**identity | known_members | endpoint))
    uvicorn.run(create_app(config=config, db=database), host="127.0.0.1", port=int(port), log_level="warning")


def validate_documents(discovery_file, catalogue_file):
    from aimarket_hub.signing import Signer
    from aimarket_hub.validator import validate_manifest, validate_well_known

    discovery, catalogue = (json.loads(Path(name).read_bytes()) for name in (discovery_file, catalogue_file))
    is_signed = Signer("validator.key", pqc=False).verify_manifest_signature(
        catalogue, discovery["signer_public_key"]
    )
    print(
        json.dumps(
            {"signed": is_signed, "errors": validate_well_known(discovery) + validate_manifest(catalogue)}
        )
    )


if __name__ == "__main__":
    {"serve": run_server, "validate": validate_documents}[sys.argv[1]](*sys.argv[2:])
