"""Black-box conformance checks of any index against the marketplace discovery draft."""

from firsthop.client.conformance.findings import Finding, Report
from firsthop.client.conformance.runner import check_index

__all__ = ["Finding", "Report", "check_index"]
