"""HTTP tests of the publish page's name check and card preview."""

import httpx
import pytest

from tests.support.descriptors import create_card
from tests.support.listings import create_skills


@pytest.fixture(scope="module")
def check_form(serve_module, sandbox_module):
    limits = ["--limit", "previews_per_minute=8", "--trusted-proxy", "127.0.0.1"]
    server = serve_module(*limits, *sandbox_module.server_arguments)

    def post_form(subject="shop.example", subject_type="domain", url=None, client="192.0.2.1", **headers):
        body = {"subject": subject, "subjectType": subject_type, "targetUrl": url}
        return httpx.post(
            server.url + "/publish/check", json=body, headers={"x-forwarded-for": client, **headers}
        )

    return post_form


@pytest.mark.parametrize(
    ("text", "subject_type", "expected"),
    [
        *(
            (text, "email", "john@example.net")
            for text in (
                "<john@example.net>",
                '"Doe, John" <John@Example.net>,',
                "mailto:john@example.net",
                "“john@example.net”",
                "\u202ajohn@example.net\u202c\u00a0",
            )
        ),
        ("http://Shop.example/about?a=1", "domain", "shop.example"),
        ("shop.example/about", "domain", "shop.example"),
        ("a@example.net, b@example.net", "email", "bad-email"),
        ("<a@example.net>, <b@example.net>", "email", "bad-email"),
        ("github.io", "domain", "bad-domain"),
        ("é@shop.example", "agent-name", "bad-agent-name"),
    ],
)
def test_pasted_name_is_parsed_or_gets_its_reason(check_form, text, subject_type, expected):
    body = check_form(text, subject_type).json()
    assert (body.get("reason") or body["subject"]) == expected


def test_preview_is_a_bounded_summary(check_form, sandbox_module):
    url, skills = "https://cards.example/large.json", create_skills(*["text"] * 150)
    sandbox_module.site.put(url, create_card(skills=skills, description="x" * 50_000, extra="unparsed"))
    response = check_form(url=url)
    card = response.json()["card"]
    assert (len(card["skills"]), card["skillCount"]) == (10, 150)
    assert len(response.content) < 2000 and "unparsed" not in response.text


def test_preview_discloses_nothing_of_another_document(check_form, sandbox_module):
    url = "https://cards.example/other.json"
    sandbox_module.site.put(url, {"private": "content"})
    body = check_form(url=url).json()
    assert (body["problem"], "card" in body) == ({"reason": "not-a-descriptor"}, False)


def test_preview_is_refused_for_loopback_and_for_other_sites(check_form, sandbox_module):
    own_origin = check_form().url.copy_with(scheme="https", path="/")
    assert check_form(url=str(own_origin)).json()["problem"] == {"reason": "no-address"}
    request_count = len(sandbox_module.site.requests)
    response = check_form(url="https://cards.example/a.json", **{"sec-fetch-site": "cross-site"})
    assert (response.status_code, len(sandbox_module.site.requests)) == (403, request_count)


def test_previews_are_limited_for_each_client(check_form, sandbox_module):
    url = "https://cards.example/limited.json"
    sandbox_module.site.put(url, create_card())
    bodies = [check_form(url=url, client="192.0.2.2").json() for _ in range(12)]
    assert "card" in bodies[0] and bodies[-1]["problem"]["code"] == "rate-limited"
    fetch_count = sum(request.url == url for request in sandbox_module.site.requests)
    assert fetch_count == sum("card" in body for body in bodies)
    assert "card" in check_form(url=url, client="192.0.2.3").json()
