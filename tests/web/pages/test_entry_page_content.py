"""Tests of an entry's input table, and of its snippets in real shells."""

import ast
import json
import shlex
import subprocess

import pytest
from a2a.compat.v0_3.types import SendMessageRequest as LegacySendMessageRequest
from a2a.types import SendMessageRequest
from google.protobuf.json_format import ParseDict
from hypothesis import given, settings
from hypothesis import strategies as st

from firsthop.core.search import SearchMatch
from firsthop.web.pages.input_table import MAX_ROWS, list_inputs
from firsthop.web.pages.snippets import create_snippets

SHELL_TEXTS = [
    "mark",
    "$(mark)",
    "`mark`",
    "'; mark; '",
    '"; mark; "',
    "\\'; mark #",
    '\\"; mark #',
    "a\nmark\n",
    "\x03mark\r",
    "!! $HOME > file * 👩\u200d💻 \U000e0041",
]


def create_match(**members):
    return SearchMatch(**{"name": "tool", "origin": "https://index.example", "source_hub": "local"} | members)


def get_snippets(match):
    return {
        snippet.label: snippet.code for snippet in create_snippets(match, list_inputs(match.input_schema))
    }


def create_matches_containing(text):
    package = {
        "registryType": "npm",
        "identifier": "tool",
        "packageArguments": [{"value": text}, {"type": "named", "name": text, "value": text}],
        "environmentVariables": [{"name": text, "isRequired": True}],
    }
    common = {"name": text, "server": text + "s", "invoke_url": f"https://a.example/{text}"}
    return [
        create_match(subject=text, subject_type="uri", packages=[package], server=text),
        create_match(protocol="mcp", input_schema={"required": [text]}, **common),
        create_match(protocol="mcp", headers=[text], **common),
        create_match(protocol="a2a", tenant=text, protocol_version=text, **common),
    ]


def paste_into_shell(shell, code, directory):
    """Return the calls of the stub programs, each as a list of words. No real program is on the PATH."""
    definitions = "".join(
        f"{name}() {{ printf '%s\\0' {name} \"$@\"; printf '\\1'; }}\n"
        for name in ("mark", "firsthop", "npx", "curl")
    )
    # An interactive shell continues after a syntax error, and expands history.
    script = f"PATH=/nonexistent; unset HISTFILE\n{definitions}{code}\n"
    output = subprocess.run(
        shell, input=script.encode(), cwd=directory, capture_output=True, start_new_session=True, timeout=60
    ).stdout.decode()
    return [call.split("\0")[:-1] for call in output.split("\1")[:-1]]


@pytest.mark.parametrize(
    "shell", [["bash", "--norc", "--noediting", "-i"], ["dash", "-i"]], ids=["bash", "dash"]
)
@pytest.mark.parametrize("text", SHELL_TEXTS)
def test_no_snippet_runs_a_publishers_text_in_a_shell(shell, text, tmp_path):
    assert paste_into_shell(shell, 'true "$(mark >&3)" 3>&1; mark a', tmp_path)[-1] == ["mark", "a"]
    codes = [code for match in create_matches_containing(text) for code in get_snippets(match).values()]
    assert len(codes) >= 5
    for code in codes:
        is_command = code.startswith(("firsthop", "npx", "curl"))
        assert paste_into_shell(shell, code, tmp_path) == ([shlex.split(code)] if is_command else []), code
        assert code.replace("\n", "").isprintable()
    assert not list(tmp_path.iterdir())


@settings(max_examples=100)
@given(st.sampled_from(SHELL_TEXTS) | st.text(min_size=1).filter(lambda text: text == text.strip()))
def test_snippets_preserve_the_text(text):
    listed, tool, _, _ = map(get_snippets, create_matches_containing(text))
    for code in listed["Resolve it in Python"], tool["Call it in Python"]:
        assert text in [node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant)]
    [server] = json.loads(listed["Add it to an MCP client (npm)"])["mcpServers"].values()
    assert server["args"] == ["-y", "tool", text, text, text]
    if command := listed.get("Resolve it in a shell"):
        assert shlex.split(command)[-1] == text


@pytest.mark.parametrize(
    ("package", "expected_command"),
    [
        ({"registryType": "npm", "identifier": "@team/tool", "version": "1.2.0"}, "npx -y @team/tool@1.2.0"),
        ({"registryType": "pypi", "identifier": "tool", "version": "1.2"}, "uvx tool@1.2"),
        (
            {
                "registryType": "oci",
                "identifier": "images.example/tool:1",
                "version": "1",
                "runtimeArguments": [{"type": "named", "name": "--privileged"}],
                "environmentVariables": [{"name": "KEY", "isRequired": True}, {"name": "DEBUG"}],
            },
            "docker run -i --rm -e KEY images.example/tool:1",
        ),
        ({"registryType": "npm", "identifier": "--call=mark"}, None),
        ({"registryType": "npm", "identifier": "tool", "version": "npm:other"}, None),
        ({"registryType": "pypi", "identifier": "git+https://git.example/tool"}, None),
        ({"registryType": ["npm"], "identifier": 7}, None),
    ],
)
def test_package_command_has_no_option_from_the_publisher(package, expected_command):
    codes = list(get_snippets(create_match(packages=[package])).values())
    assert codes[1:] == ([expected_command] if expected_command else [])


def test_a2a_request_is_valid_for_the_sdk():
    def get_request(**members):
        match = create_match(protocol="a2a", invoke_url="https://agent.example/a2a", **members)
        words = shlex.split(get_snippets(match)["Send it a message"])
        return json.loads(words[words.index("--json") + 1])

    request = ParseDict(get_request(protocol_version="1.0", tenant="it's")["params"], SendMessageRequest())
    assert (request.tenant, request.message.parts[0].text) == ("it's", "Your request")
    assert (
        LegacySendMessageRequest.model_validate(get_request(protocol_version="0.3.0")).method
        == "message/send"
    )


def test_unsafe_address_gets_no_snippet():
    assert not get_snippets(
        create_match(protocol="mcp", invoke_url="http://a.example", invoke_caution="http")
    )


def describe_inputs(schema):
    return [(row.name, row.type, row.is_required) for row in list_inputs(schema)]


def test_inputs_follow_references_and_combinators():
    node = {"type": "object", "properties": {"id": {"type": "integer"}, "next": {"$ref": "#/$defs/node"}}}
    schema = {
        "allOf": [{"properties": {"tree": {"$ref": "#/$defs/node"}}}, {"required": ["key"]}],
        "oneOf": [
            {"properties": {"kind": {"const": "a", "type": "string"}}, "required": ["kind", "tree"]},
            {"properties": {"kind": {"const": "b", "type": "string"}}, "required": ["kind"]},
        ],
        "$defs": {"node": node},
    }
    assert describe_inputs(schema) == [
        ("kind", "string", True),
        ("key", "any", True),
        ("tree", "object", False),
        ("tree.id", "integer", False),
        ("tree.next", "object", False),
    ]
    assert list_inputs(schema)[0].allowed_values == ['"a"', '"b"']


def test_exponential_schema_is_truncated_without_losing_top_level_inputs():
    definitions = {
        str(level): {"properties": {f"p{n}": {"$ref": f"#/$defs/{level + 1}"} for n in range(100)}}
        for level in range(10)
    }
    rows = list_inputs({"$ref": "#/$defs/0", "$defs": definitions})
    assert len(rows) == MAX_ROWS
    assert [row.type for row in rows if row.depth == 0] == ["object"] * 100


KEYWORDS = [
    "properties",
    "required",
    "type",
    "items",
    "anyOf",
    "allOf",
    "enum",
    "const",
    "default",
    "$ref",
    "a",
]


@given(
    st.recursive(
        st.none() | st.integers() | st.sampled_from(["a", "array", "#", "#/anyOf/0", "#/properties/a"]),
        lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), values),
    )
)
def test_every_input_of_an_arbitrary_schema_has_a_type(schema):
    assert all(row.type for row in list_inputs({"properties": {"a": schema}}) + list_inputs(schema))
