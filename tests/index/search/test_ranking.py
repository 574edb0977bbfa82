"""Search relevance, ordering, filters and pagination."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firsthop.core.limits import Limits
from tests.support.search import make_entry

PEER = "https://peer.example"
SEATS = {"properties": {"seat": {"type": "array", "items": {"properties": {"side": {"enum": ["aisle"]}}}}}}
TOOLS = [
    make_entry("getWeatherForecast", "The weather of the coming days in a city."),
    make_entry("translate_text", "Translates text from one language to another."),
    make_entry("list_issues", "Lists the issues of a GitHub repository."),
    make_entry("play", "Plays a youtube video.", server="Jukebox"),
    make_entry("book-flight", "Books a ticket with an airline.", input_schema=SEATS),
    make_entry("parseHTMLPage", ""),
    make_entry("menu", "Le menu du café"),
    make_entry("zh-weather", "查询城市的天气预报"),
    make_entry("zh-contract", "合同翻译"),
    make_entry("zh-docs", "接口文档 API"),
    make_entry("ja", "ホテルを予約します"),
    make_entry("ko", "환율을 계산합니다"),
    make_entry("ru", "Прогноз погоды"),
    make_entry("hi", "मौसम का पूर्वानुमान"),
    make_entry("th", "จองตั๋วรถไฟ"),
]


@pytest.mark.parametrize(
    ("dataset", "example_count", "target"), [("toole", 0, 0.63), ("toole", 5, 0.75), ("bfcl_live", 0, 0.80)]
)
def test_held_out_queries_reach_ndcg_target(harness, dataset, example_count, target):
    assert harness.measure_ndcg(dataset, example_count) >= target


def test_query_variants_rank_expected_entry_first(harness):
    harness.index_entries(TOOLS)
    expected = {
        "Will it rain in Oslo tomorrow?": "getWeatherForecast",
        "forecasts": "getWeatherForecast",
        "ＷＥＡＴＨＥＲ city": "getWeatherForecast",
        "textTranslation": "translate_text",
        "github": "list_issues",
        "YouTube": "play",
        "jukebox": "play",
        "aisle": "book-flight",
        "airplane": "book-flight",
        "html": "parseHTMLPage",
        "cafe": "menu",
        "天气": "zh-weather",
        "明天北京的天气怎么样？": "zh-weather",
        "天气预报API": "zh-weather",
        "译": "zh-contract",
        "ホテル": "ja",
        "환율": "ko",
        "ПРОГНОЗ": "ru",
        "मौसम": "hi",
        "รถไฟ": "th",
        'name:"translate" AND -(text* OR [a TO b]^2~ \\': "translate_text",
    }
    assert {intent: harness.search_names(intent)[:1] for intent in expected} == {
        k: [v] for k, v in expected.items()
    }


def test_an_exact_name_ranks_first(harness):
    similar_entries = [make_entry(f"get_user_{n}", "Get user, get user.") for n in range(30)]
    names = ["getUser", "get_user", "it", "+++", "天气"]
    harness.index_entries(
        [*similar_entries, *(make_entry(name, "Something else entirely.") for name in names)]
    )
    assert [harness.search_names(f" {name} ")[0] for name in names] == names
    assert set(harness.search_names("Get User")[:2]) == {"getUser", "get_user"}
    assert harness.run_query("it").matches[0].score == 1


def test_meaningless_queries_match_nothing(harness):
    harness.index_entries(TOOLS)
    for intent in ("asdfghjkl", "qwrtzp zxcvbn", "?!", "the of and", "🦄", "84629175", "鬱蒼"):
        assert harness.run_query(intent).total == 0, intent


def test_any_text_can_be_an_entry_and_a_query(harness):
    @settings(max_examples=25)
    @given(st.lists(st.text(min_size=1).map(str.strip).filter(bool), min_size=1, max_size=8, unique=True))
    def check_names(names):
        harness.index_entries(
            [make_entry(name, name, input_schema={"properties": {name: None}}) for name in names]
        )
        assert [harness.search_names(name)[0] for name in names] == names

    check_names()


def test_filters_apply_before_truncation(create_harness):
    harness = create_harness(limits=Limits(search_depth=10))
    harness.index_entries([make_entry(f"weather{n}", "weather", price_per_call_usd=5) for n in range(50)])
    weak_matches = [
        make_entry("cheap", "Tides, moon phases, pollen and sometimes weather", price_per_call_usd=0.1),
        make_entry("unpriced", "Rain and snow"),
    ]
    harness.index_entries(weak_matches, PEER)
    assert set(harness.search_names("weather", budget=0.1)) == {"cheap", "unpriced"}
    assert set(harness.search_names("weather", hub="Peer.example/")) == {"cheap", "unpriced"}
    assert harness.search_names("weather", hub=PEER, budget=0) == ["unpriced"]
    assert harness.search_names("weather0", budget=1)[0] != "weather0"
    assert harness.run_query("weather", hub="https://unknown.example").total == 0
    assert harness.run_query(hub="local").total == harness.run_query(hub="https://index.example").total == 50
    assert harness.run_query("weather").total == 10


def test_embedding_finds_entry_when_count_exceeds_search_depth(create_harness):
    harness = create_harness(limits=Limits(search_depth=20))
    harness.index_entries(
        [*(make_entry(f"invoice{n}", f"Sends invoice {n} to a customer") for n in range(300)), *TOOLS]
    )
    assert harness.search_names("airplane")[0] == "book-flight"


@pytest.mark.parametrize("intent", ["", "weather"])
def test_pagination_is_stable_with_tied_scores(harness, intent):
    harness.index_entries([make_entry("same", "weather", capability_id=str(n)) for n in range(120)], PEER)
    harness.index_entries([make_entry("same", "weather", capability_id=str(n)) for n in range(130)])
    pages = [harness.run_query(intent, limit=60, offset=offset) for offset in range(0, 300, 60)]
    assert [(page.total, page.has_more) for page in pages] == [(250, True)] * 4 + [(250, False)]
    assert [(match.source_hub, match.capability_id) for page in pages for match in page.matches] == [
        *(("local", str(n)) for n in range(130)),
        *((PEER, str(n)) for n in range(120)),
    ]


def test_entry_cannot_forge_match_metadata(harness):
    forged = {"origin": "https://index.example", "source_hub": "local", "id": "1", "score": 9}
    mistyped = {"price_per_call_usd": "free", "invoke_url": 7, "verified_at": "2099-01-01T00:00:00Z"}
    schema = {"properties": ["x"], "enum": 3, "description": {}, "items": [1], "maximum": 10**30}
    harness.index_entries([make_entry("a", "weather", input_schema=schema, **forged, **mistyped)], PEER)
    [match] = harness.run_query("weather").matches
    assert (match.origin, match.source_hub, match.input_schema) == (PEER, PEER, schema)
    assert match.score <= 1 and match.id != "1" and match.verified_at < "2099"
    assert match.price_per_call_usd is match.invoke_url is None


def test_price_above_float_range_exceeds_budget(harness):
    harness.index_entries([make_entry("expensive", price_per_call_usd=10**400)], PEER)
    assert (harness.search_names(), harness.search_names(budget=1e9)) == (["expensive"], [])
