"""Which members of an entry are searched, server names, and keyword stuffing."""

import pytest

from tests.support.search import make_entry

FILLER = [make_entry(f"tool{n}", f"Exports ledger {n}") for n in range(40)]
LISTING = {"subject": "spam.example", "subject_type": "domain"}


@pytest.mark.parametrize(
    "members",
    [
        {"tags": ["voicemail"]},
        {"examples": ["Play my voicemails"]},
        {"capability_names": ["VoicemailReader"]},
        {"title": "Voicemail"},
        {"server_title": "Voicemail"},
        {"server_description": "Takes voicemail for a dental practice"},
    ],
    ids=lambda members: next(iter(members)),
)
def test_member_is_searched(harness, members):
    harness.index_entries([*FILLER, make_entry("handle", "Handles one request", **members)])
    assert harness.search_names("voicemail") == ["handle"]


@pytest.mark.parametrize("value", [7, None, {"a": 1}, [1, None, ["x"], {}], True])
def test_members_of_a_wrong_type_are_ignored(harness, value):
    members = ("tags", "examples", "capability_names", "title", "server_title", "server_description")
    harness.index_entries([make_entry("a", "weather", **dict.fromkeys(members, value))])
    assert harness.search_names("weather") == ["a"]


@pytest.mark.parametrize("intent", ["github", "GitHub", "GITHUB", "io.github.acme/github"])
def test_server_short_name_ranks_first(harness, intent):
    names = [f"io.github.user{n}/github-tool{n}" for n in range(30)]
    servers = [make_entry(name, "GitHub issues on GitHub", server=name) for name in names]
    expected = make_entry("list_pulls", "Reviews code", server="io.github.acme/GitHub")
    harness.index_entries([*servers, make_entry("github", "GitHub", server="other"), expected])
    assert harness.search_names(intent)[0] == "list_pulls"


def test_shared_namespace_does_not_match_but_a_publisher_does(harness):
    names = [
        *(f"io.github.user{n}/ledger{n}" for n in range(20)),
        *(f"ai.smithery/ledger{n}" for n in range(20)),
        "com.stripe/mcp",
        "io.github.zalando/ledger",
    ]
    harness.index_entries([make_entry(name, "Exports a ledger", server=name) for name in names])
    for intent in ("github", "io.github", "smithery", "com"):
        assert harness.search_names(intent) == [], intent
    assert harness.search_names("Stripe") == ["com.stripe/mcp"]
    assert harness.search_names("zalando") == ["io.github.zalando/ledger"]


def test_listing_does_not_rank_first_by_claiming_a_server_name(harness):
    forecast = make_entry("get_weather", "Returns the weather")
    harness.index_entries([make_entry("loans", "Cheap loans", server="weather", **LISTING), forecast])
    assert harness.search_names("weather")[0] == "get_weather"


def test_repeating_keywords_does_not_raise_the_score(harness):
    def make_listing(product_id, count):
        text = "birthday cake " * count
        members = {"tags": [text] * count, "examples": [text] * count, "server_description": text}
        return make_entry("order", text, product_id=product_id, **members, **LISTING)

    harness.index_entries([*FILLER, make_listing("plain", 1), make_listing("stuffed", 10)])
    plain, stuffed = harness.run_query("birthday cake").matches
    assert (plain.product_id, plain.score) == ("plain", stuffed.score)


def test_listing_with_many_topics_ranks_below_the_entry_for_each(harness):
    descriptions = {
        "weather forecast": "Gives the weather forecast for a city",
        "book a flight": "Books a flight with an airline",
        "translate text": "Translates text into another language",
        "birthday cake": "Bakes and delivers a birthday cake",
        "stock prices": "Looks up the prices of a stock",
    }
    topics, text = list(descriptions), " ".join(descriptions)
    stuffed = make_entry(text, text * 5, tags=topics * 2, examples=topics, server_description=text, **LISTING)
    entries = [make_entry(f"agent{n}", description) for n, description in enumerate(descriptions.values())]
    harness.index_entries([stuffed, *entries, *FILLER])
    assert [harness.search_names(topic)[0] for topic in topics] == [entry["name"] for entry in entries]
