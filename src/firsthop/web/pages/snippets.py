"""Builds the code that an entry's page offers to copy. All of an entry's text is untrusted.

No snippet runs that text when pasted into a shell, not even the Python and JSON ones: their string literals
escape what a shell expands, and never start a line.
"""

import json
import re
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from firsthop.core.search import SearchMatch
from firsthop.descriptors.json_documents import JsonObject, as_dict_list, as_string_list, get_string
from firsthop.web.pages.input_table import InputRow

_MAX_PACKAGES = 5
_MAX_SNIPPET_LENGTH = 10_000
_MCP_TRANSPORT_TYPES = {None: "http", "streamable-http": "http", "sse": "sse"}
_SHELL_METACHARACTERS = frozenset("\"'`$!\\“”„‘’")
# By registry type: the command, the separator before the version, and the grammar of a package name.
# The grammars exclude options, paths and URLs.
_RUNNERS = {
    "npm": (["npx", "-y"], "@", re.compile(r"(@\w[\w.-]*/)?\w[\w.-]*", re.ASCII)),
    "pypi": (["uvx"], "@", re.compile(r"\w[\w.-]*", re.ASCII)),
    "oci": (["docker", "run", "-i", "--rm"], ":", re.compile(r"\w[\w./:@-]*", re.ASCII)),
}
_VERSION = re.compile(r"\w[\w.+-]*", re.ASCII)
_VARIABLE_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)


class Snippet(NamedTuple):
    """`code` to copy, under a `label`, with a `note` on what the user must know or fill in."""

    label: str
    code: str
    note: str = ""


def create_snippets(match: SearchMatch, inputs: list[InputRow]) -> list[Snippet]:
    """Return the ways to use `match`, whose inputs are `inputs`. The verified ones are first."""
    snippets = list(_create_resolve_snippets(match))
    if match.invoke_url and not match.invoke_caution:
        if match.protocol == "mcp":
            snippets += _create_mcp_snippets(match, inputs)
        elif match.protocol == "a2a" and (match.transport or "JSONRPC").upper() == "JSONRPC":
            snippets.append(_create_a2a_snippet(match))
    for package in as_dict_list(match.packages)[:_MAX_PACKAGES]:
        snippets += _create_package_snippets(match, package)
    return [snippet for snippet in snippets if 0 < len(snippet.code) <= _MAX_SNIPPET_LENGTH]


def _create_resolve_snippets(match: SearchMatch) -> Iterator[Snippet]:
    if not (match.subject and match.subject_type):
        return
    subject, origin, subject_type = map(_format_python, (match.subject, match.origin, match.subject_type))
    is_local = match.source_hub == "local"
    imports, policy = ("Resolver", "") if is_local else ("Policy, Resolver", ", policy=Policy(recheck=True)")
    yield Snippet(
        "Resolve it in Python",
        f"from firsthop import {imports}\n\n"
        f"resolver = Resolver({origin})\n"
        f"agent = resolver.resolve({subject}, subject_type={subject_type}{policy})\n"
        "print(agent.endpoint)",
    )
    options = ["--index", match.origin, "--subject-type", match.subject_type, *["--recheck"] * (not is_local)]
    separator = ["--"] * match.subject.startswith("-")
    yield Snippet(
        "Resolve it in a shell", _format_command("firsthop", "resolve", *options, *separator, match.subject)
    )


def _create_mcp_snippets(match: SearchMatch, inputs: list[InputRow]) -> Iterator[Snippet]:
    if not (transport_type := _MCP_TRANSPORT_TYPES.get(match.transport)):
        return
    headers = dict.fromkeys(as_string_list(match.headers), "")
    server = {"type": transport_type, "url": match.invoke_url} | ({"headers": headers} if headers else {})
    yield _create_configuration_snippet(match, server, "Fill in the headers." if headers else "")
    # An entry that has its server's name describes the whole server, and not one tool.
    if transport_type == "http" and not headers and match.name != match.server:
        names = [row.name for row in inputs if row.is_required and row.depth == 0]
        arguments = ", ".join(f"{_format_python(name)}: ..." for name in names)
        yield Snippet(
            "Call it in Python",
            "from mcp import Client\n\n"
            f"async with Client({_format_python(match.invoke_url or '')}) as client:\n"
            f"    result = await client.call_tool({_format_python(match.name)}, {{{arguments}}})",
            "It uses the mcp package, in an async function."
            + " Replace each ... with a value." * bool(names),
        )


def _create_a2a_snippet(match: SearchMatch) -> Snippet:
    version = match.protocol_version or "0.3"
    if version.startswith("0."):
        method, headers = "message/send", []
        message = {"kind": "message", "role": "user", "parts": [{"kind": "text", "text": "Your request"}]}
    else:
        method, headers = "SendMessage", ["--header", f"A2A-Version: {'.'.join(version.split('.')[:2])}"]
        message = {"role": "ROLE_USER", "parts": [{"text": "Your request"}]}
    parameters = {"message": {"messageId": "1", **message}} | (
        {"tenant": match.tenant} if match.tenant else {}
    )
    body = _format_json({"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters})
    return Snippet(
        "Send it a message",
        _format_command("curl", "--globoff", *headers, "--json", body, "--url", match.invoke_url or ""),
        "Replace “Your request”, and give each message a new messageId.",
    )


def _create_package_snippets(match: SearchMatch, package: JsonObject) -> Iterator[Snippet]:
    registry_type, name = get_string(package, "registryType"), get_string(package, "identifier")
    transport = package.get("transport")
    is_stdio = not isinstance(transport, dict) or transport.get("type") == "stdio"
    if registry_type not in _RUNNERS or not is_stdio:
        return
    runner, separator, grammar = _RUNNERS[registry_type]
    version = get_string(package, "version")
    if not grammar.fullmatch(name) or (version and not _VERSION.fullmatch(version)):
        return
    if version and not (registry_type == "oci" and ":" in name.rpartition("/")[2]):
        name += separator + version
    variables = {
        get_string(variable, "name"): ""
        for variable in as_dict_list(package.get("environmentVariables"))
        if variable.get("isRequired") and _VARIABLE_NAME.fullmatch(get_string(variable, "name"))
    }
    forwarding = [word for variable in variables for word in ("-e", variable) if registry_type == "oci"]
    command = [*runner, *forwarding, name, *_iterate_package_arguments(package)]
    notes = [
        "This downloads its publisher’s code, and runs it on your machine.",
        f"Set {', '.join(variables)}." if variables else "",
        package.get("runtimeArguments")
        and f"The options that it asks of {runner[0]} are left out: see Packages.",
        (url := get_string(package, "registryBaseUrl")) and f"It is published at {url}.",
    ]
    server = {"command": command[0], "args": command[1:]} | ({"env": variables} if variables else {})
    yield _create_configuration_snippet(match, server, " ".join(filter(None, notes)), f" ({registry_type})")
    yield Snippet(f"Run it in a shell ({registry_type})", _format_command(*command))


def _iterate_package_arguments(package: JsonObject) -> Iterator[str]:
    for argument in as_dict_list(package.get("packageArguments")):
        value = get_string(argument, "value", "default")
        if get_string(argument, "value") or argument.get("isRequired"):
            if argument.get("type") == "named":
                yield get_string(argument, "name")
            yield value or f"<{get_string(argument, 'valueHint') or 'value'}>"


def _create_configuration_snippet(
    match: SearchMatch, server: JsonObject, note: str, suffix: str = ""
) -> Snippet:
    name = re.sub(r"[^A-Za-z0-9_]+", "-", (match.server or match.name).rpartition("/")[2])[:64].strip("-")
    members = ",\n".join(f'      "{key}": {_format_json(value)}' for key, value in server.items())
    code = f'{{\n  "mcpServers": {{\n    "{name or "server"}": {{\n{members}\n    }}\n  }}\n}}'
    return Snippet(f"Add it to an MCP client{suffix}", code, note)


def _format_command(*words: str) -> str:
    """Return `words` quoted for a shell, or "" if quotes cannot make one of them inert.

    A terminal acts on control characters inside quotes, and fish on a backslash before a quote.
    """
    is_inert = all(word.isprintable() and not re.search(r"\\(['\\]|$)", word) for word in words)
    return shlex.join(words) if is_inert else ""


def _is_unsafe(character: str) -> bool:
    return character in _SHELL_METACHARACTERS or not character.isprintable()


def _format_python(text: str) -> str:
    def escape_character(character: str) -> str:
        code_point = ord(character)
        return f"\\u{code_point:04x}" if code_point <= 0xFFFF else f"\\U{code_point:08x}"

    return '"' + "".join(escape_character(c) if _is_unsafe(c) else c for c in text) + '"'


def _format_json(value: Any) -> str:
    """Return `value` as one line of JSON."""
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{_format_json(key)}: {_format_json(item)}" for key, item in value.items()) + "}"
        )
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_json, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)

    def escape_character(character: str) -> str:
        return "\\u" + character.encode("utf-16-be", "surrogatepass").hex(" ", 2).replace(" ", "\\u")

    return '"' + "".join(escape_character(c) if _is_unsafe(c) else c for c in value) + '"'
