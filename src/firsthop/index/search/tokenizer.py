"""Tokenizes entries and queries identically. Queries have no operators or special syntax."""

import re
import unicodedata

from tantivy import Filter, TextAnalyzerBuilder, Tokenizer

MAX_FIELD_LENGTH = 4000
"""Each field is truncated to this length, which bounds the cost of indexing an entry."""

_STOP_WORDS = """
    a about after all also am an and any are as at be been being but by can could d did do does for from had
    has have he hello her here hi him his how i if in into is it its just like ll m me my need of on or our
    please re s she should so some such t than thanks that the their them then there these they this those to
    us ve want was we were what when where which while who why will with would you your
"""
_CAMEL_CASE_BOUNDARY = re.compile(
    r"(?<=[a-z0-9])(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})"
)
_CAMEL_CASE_WORD = re.compile(r"(?<![A-Za-z0-9])[A-Za-z][a-z0-9]{1,20}[A-Z][A-Za-z0-9]{0,40}")
_HAN = "\u3400-\u9fff\U00020000-\U0003ffff"
# Scripts written without spaces between words: Han, kana, Hangul, Thai, Lao, Myanmar and Khmer.
_UNSPACED_SCRIPT_RUN = re.compile(
    f"[{_HAN}\u3041-\u30fa\u30fc\uac00-\ud7a3\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff]+"
)
_NAME_SEPARATORS = re.compile(r"[\s_.\-]+")
_HAN_CHARACTER = re.compile(f"[{_HAN}]")

_ANALYZER = (
    TextAnalyzerBuilder(Tokenizer.regex(r"[\p{L}\p{N}\p{M}]+"))
    .filter(Filter.remove_long(64))
    .filter(Filter.ascii_fold())
    .filter(Filter.custom_stopword(_STOP_WORDS.split()))
    .build()
)
_STEMMER = TextAnalyzerBuilder(Tokenizer.whitespace()).filter(Filter.stemmer("english")).build()


def tokenize_text(text: str) -> list[str]:
    """Return the lowercase tokens of `text`, split at camel case and underscores, without stop words."""
    text = text[:MAX_FIELD_LENGTH]
    if not text.isascii():
        text = _UNSPACED_SCRIPT_RUN.sub(_split_into_bigrams, unicodedata.normalize("NFKC", text))
    return _ANALYZER.analyze(_CAMEL_CASE_BOUNDARY.sub(" ", text).casefold())


def stem_tokens(tokens: list[str]) -> list[str]:
    """Return the English stem of each of `tokens`."""
    return _STEMMER.analyze(" ".join(tokens))


def find_camel_case_words(text: str) -> list[str]:
    """Return the camel-case words of `text` unsplit, so that "github" matches "GitHub"."""
    return [word.lower() for word in _CAMEL_CASE_WORD.findall(text[:MAX_FIELD_LENGTH])]


def normalize_name(name: str) -> str:
    """Return `name` without case and separators: get_weather, getWeather and "get weather" are equal."""
    return _NAME_SEPARATORS.sub("", unicodedata.normalize("NFKC", name)).casefold()


def extract_schema_text(schema: object) -> str:
    """Return the property names, descriptions and enum values of the JSON Schema `schema`."""
    schemas, phrases = [schema], []
    for schema in schemas:  # breadth-first: the list grows during iteration
        if not isinstance(schema, dict):
            continue
        if isinstance(description := schema.get("description"), str):
            phrases.append(description)
        if isinstance(enum_values := schema.get("enum"), list):
            phrases += [value for value in enum_values if isinstance(value, str)]
        if isinstance(properties := schema.get("properties"), dict):
            phrases += properties
            schemas += properties.values()
        if "items" in schema:
            schemas.append(schema["items"])
    return " ".join(phrases)


def _split_into_bigrams(match: re.Match[str]) -> str:
    """Split a run of unspaced text into bigrams, plus unigrams for Han characters, which are often words."""
    run = match[0]
    bigrams = [run[offset : offset + 2] for offset in range(len(run) - 1)]
    return " ".join(["", *bigrams, *(_HAN_CHARACTER.findall(run) if bigrams else [run]), ""])
