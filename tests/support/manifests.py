"""Builds fleet manifests."""

import json

from tests.support.publishing import CARD, URL


def create_binding(subject, target=URL, target_type=CARD, **options):
    return {"subject": subject, "target": target, "target_type": target_type} | options


def write_manifest(path, bindings):
    tables = (
        "[[binding]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in binding.items())
        for binding in bindings
    )
    path.write_text("\n".join(tables))
    return path
