"""Text output of binding reports, shared by the publisher's and the operator's commands."""

from collections.abc import Iterable, Iterator

from firsthop.core.reports import BindingReport


def format_binding_reports(reports: Iterable[BindingReport]) -> Iterator[str]:
    """Yield the status, target, explanation and next step of each of `reports`."""
    for report in reports:
        yield f"{report.subject} ({report.subject_type}): {report.status}"
        yield f"  → {report.target_url} ({report.target_type})"
        yield f"  {report.explanation}"
        if report.next_step:
            yield f"  Next: {report.next_step}"
        if report.listing:
            yield f"  Listing: {report.listing.status}. {report.listing.explanation}"
