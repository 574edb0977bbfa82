"""Test data and user actions for the console and the catalogue pages, against a server process."""

import re
import time

import httpx
import msgspec

from firsthop.core.formatting import to_utc_datetime
from firsthop.core.keys import PrivateKey
from firsthop.core.listings import sign_listing_statement
from firsthop.core.statements import Statement, Submission, sign_statement
from firsthop.core.subjects import parse_subject
from tests.support.descriptors import create_card
from tests.support.listings import create_skills
from tests.support.publishing import CARD, publish_domain_proof


class DomainOwner:
    """A key that proves `domain` in `sandbox`, and publishes listings to `server` over HTTP."""

    def __init__(self, server, sandbox, domain):
        self._server, self._sandbox, self._domain = server, sandbox, domain
        self.key = PrivateKey.generate()
        publish_domain_proof(sandbox, domain, server.url, self.key.public.did, by="file")

    def publish_listing(self, subject, *skill_descriptions, path="card.json", **card_members):
        """Publish and list `subject`. Its card is hosted only if it has `skill_descriptions`."""
        parsed = parse_subject(subject)
        url = f"https://{self._domain}/{re.sub(r'[^a-z]', '-', subject)}/{path}"
        if skill_descriptions:
            self._sandbox.site.put(
                url, create_card(skills=create_skills(*skill_descriptions), **card_members)
            )
        statement = Statement(
            action="publish",
            index=self._server.url,
            issued_at=to_utc_datetime(time.time()),
            sequence=time.time_ns() // 1000,
            subject=parsed.name,
            subject_type=parsed.type,
            target_url=url,
            target_type=CARD,
        )
        token = sign_statement(self.key, statement)
        submission = Submission(token, None, sign_listing_statement(self.key, token, True))
        response = httpx.post(
            self._server.url + "/statements", json=msgspec.to_builtins(submission), timeout=60
        )
        assert response.is_success, response.text
        return url


def search_subjects(server, text):
    matches = httpx.get(server.url + "/ai-market/v2/search", params={"intent": text}, timeout=60).json()[
        "matches"
    ]
    return {match.get("subject") for match in matches}


def submit_form_twice(page, button):
    """Send the form of `button` once without following the response, as a double click does, then click."""
    button.evaluate(
        """button => fetch(button.form.getAttribute("action"), {
            method: "POST", body: new URLSearchParams(new FormData(button.form, button)), redirect: "manual",
        }).then(() => null)"""
    )
    with page.expect_navigation():
        button.click()
