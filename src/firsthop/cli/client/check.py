"""The `check` command."""

import asyncio
from collections import Counter
from collections.abc import Iterator

import click

from firsthop.cli.options import network_options, output_options
from firsthop.cli.output import Output
from firsthop.client.conformance import Report, check_index
from firsthop.net.policy import NetworkPolicy

_STATUS_LABELS = {"pass": "pass", "fail": "FAIL", "warning": "warning", "not-applicable": "n/a"}


@click.command("check")
@click.argument("url")
@network_options
@output_options
def check_conformance(url: str, network: NetworkPolicy, out: Output) -> int:
    """Test any index against the discovery draft, one requirement at a time.

    Exits with 1 if a requirement fails; warnings do not count. No pin is made or changed.

    \b
    Example:
      firsthop check https://index.example
    """
    report = asyncio.run(check_index(url, network=network))
    out.print_result(report, _format_report(report))
    return 0 if report.conforms else 1


def _format_report(report: Report) -> Iterator[str]:
    yield f"{report.index}, against {report.draft}\n\nRESULT   SECTION  REQUIREMENT"
    for finding in report.findings:
        yield f"{_STATUS_LABELS[finding.result]:<9}{finding.section:<9}{finding.requirement}"
        if finding.detail:
            yield " " * 20 + " ".join(finding.detail.split())
    counts = Counter(finding.result for finding in report.findings)
    yield (
        f"\n{'Conforms' if report.conforms else 'Does not conform'}: {counts['pass']} passed, "
        f"{counts['fail']} failed, {counts['warning']} warned, {counts['not-applicable']} not applicable."
    )
