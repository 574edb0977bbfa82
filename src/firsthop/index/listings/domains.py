"""Lists the domains whose rules and withdrawals apply to a host."""


def list_enclosing_domains(host: str) -> list[str]:
    """Return `host` and its parent domains, without the top-level domain."""
    labels = host.split(".")
    return [".".join(labels[start:]) for start in range(len(labels) - 1)]
