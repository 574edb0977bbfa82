"""python -m benchmarks.report FIGURES.json: write the tables and the chart of docs/performance.md."""

import json
import sys
from itertools import groupby
from pathlib import Path

from benchmarks.harness import Figure

DOCS_DIRECTORY = Path(__file__).resolve().parents[1] / "docs"
GENERATED_MARKER = "<!-- Written by benchmarks/report.py from here on. -->"
CHART_PREFIX, MEMORY_SUFFIX = "random hits among 1,000,000: ", ", peak memory"


def format_figure(figure):
    value = float(f"{figure.value:.3g}")
    return (
        f"{value:,.6g}{figure.unit}" if figure.unit in ("×", "/s") else f"{value:,.6g} {figure.unit}".strip()
    )


def render_tables(figures):
    yield from ("## Targets", "", "| Group | Figure | Measured | |", "|---|---|--:|---|")
    yield from (
        f"| {figure.group} | {figure.name} | {format_figure(figure)} | {figure.target_status} |"
        for figure in figures
        if figure.target_status
    )
    for group, group_figures in groupby(
        [figure for figure in figures if not figure.target_status], lambda figure: figure.group
    ):
        by_name = {figure.name: figure for figure in group_figures}
        yield from ("", f"## `{group}`", "", "| Figure | Measured | Peak memory |", "|---|--:|--:|")
        for name, figure in by_name.items():
            if not (name.endswith(MEMORY_SUFFIX) and name.removesuffix(MEMORY_SUFFIX) in by_name):
                memory = by_name.get(name + MEMORY_SUFFIX)
                yield f"| {name} | {format_figure(figure)} | {format_figure(memory) if memory else ''} |"


def render_chart(figures):
    rates = {
        figure.name.removeprefix(CHART_PREFIX): figure.value
        for figure in figures
        if figure.name.startswith(CHART_PREFIX) and figure.unit == "/s"
    }
    height = 50 + 36 * len(rates)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 680 {height}" style="font:14px sans-serif">'
    yield f'<rect width="680" height="{height}" fill="#fff"/>'
    yield '<text x="12" y="24" font-weight="bold">Lookups a second among 1,000,000, on one core</text>'
    for row_index, (name, rate) in enumerate(sorted(rates.items(), key=lambda pair: -pair[1])):
        top, width = 42 + 36 * row_index, round(420 * rate / max(rates.values()))
        colour = "#0f6b62" if name.startswith("firsthop") else "#9aa3a1"
        yield f'<text x="180" y="{top + 17}" text-anchor="end">{name}</text>'
        yield f'<rect x="190" y="{top}" width="{width}" height="24" fill="{colour}"/>'
        yield f'<text x="{198 + width}" y="{top + 17}">{float(f"{rate:.3g}"):,.0f}</text>'
    yield "</svg>"


def main(figures_file):
    figures = [Figure(**fields) for fields in json.loads(Path(figures_file).read_text())]
    page = DOCS_DIRECTORY / "performance.md"
    page.write_text(
        "\n".join(
            [
                page.read_text().partition(GENERATED_MARKER)[0] + GENERATED_MARKER,
                "",
                *render_tables(figures),
                "",
            ]
        )
    )
    (DOCS_DIRECTORY / "images" / "resolve-rate.svg").write_text("\n".join([*render_chart(figures), ""]))


if __name__ == "__main__":
    main(*sys.argv[1:])
