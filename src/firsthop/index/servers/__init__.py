"""The catalogue as servers and agents: the view that the MCP Registry API and ARD share, and mirrors."""
