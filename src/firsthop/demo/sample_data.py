"""Sample cards and tools for the demo."""

from typing import Any

CARD_TYPE = "application/a2a-agent-card+json"


def create_agent_card(name: str, url: str, skill: str) -> dict[str, Any]:
    """Return an A2A 1.0 card with one skill and the endpoint `url`."""
    return {
        "name": name,
        "description": skill,
        "version": "1.0.0",
        "supportedInterfaces": [{"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}],
        "capabilities": {},
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
        "skills": [{"id": "main", "name": name, "description": skill, "tags": ["demo"]}],
    }


def create_ai_catalog(identifier: str, name: str, card_url: str) -> dict[str, Any]:
    """Return an AI Catalog with one entry, which links to `card_url`."""
    entry = {"identifier": identifier, "displayName": name, "type": CARD_TYPE, "url": card_url}
    return {"specVersion": "1.0", "entries": [entry]}


def _create_tool(name: str, description: str, parameter: str, price: float) -> dict[str, Any]:
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    return {"name": name, "description": description, "input_schema": schema, "price_per_call_usd": price}


TOOLS = {
    "index": [
        _create_tool("order_bread", "Order bread and pastries for collection.", "items", 0.02),
        _create_tool("translate_text", "Translate text between languages.", "text", 0.01),
    ],
    "harbour": [
        _create_tool("tide_times", "High and low water for a port.", "port", 0.01),
        _create_tool("track_container", "Find where a shipping container is.", "number", 0.05),
    ],
    "observatory": [
        _create_tool("weather_forecast", "Rain, wind and temperature for the coming days.", "city", 0.01),
        _create_tool("moon_phase", "The phase of the moon on a date.", "date", 0),
    ],
}
