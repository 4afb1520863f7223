"""Regenerates the tables and plots of docs/benchmarks.md from docs/benchmarks.json, after taking new runs into it."""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.benchmark_report.cells import Run
from scripts.benchmark_report.sections import SECTIONS, by_suite, fill, plots_of

DOCS = Path(__file__).resolve().parents[1] / "docs"


def read_suites(file: Path) -> dict[str, Run]:
    """The file holds one run or a list of them."""
    content = json.loads(file.read_text(encoding="utf-8"))
    return by_suite(content if isinstance(content, list) else [content])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "runs", nargs="*", type=Path, metavar="RUN.json", help="each suite in it replaces the saved one"
    )
    parser.add_argument("--docs", type=Path, default=DOCS, metavar="DIR", help="default: this repository's")
    arguments = parser.parse_args(argv)
    saved, page = arguments.docs / "benchmarks.json", arguments.docs / "benchmarks.md"
    suites: dict[str, Run] = {}
    for file in [saved, *arguments.runs]:
        try:
            found = read_suites(file)
            text = fill(page.read_text(encoding="utf-8"), suites := suites | found)
        except OSError as error:
            parser.error(str(error))
        except (ValueError, KeyError, TypeError) as error:
            parser.error(f"{file} is not the JSON of a run with its peers: {type(error).__name__}: {error}")
        if not found and file != saved:
            parser.error(f"{file} holds none of the suites that the page takes: {', '.join(SECTIONS)}")

    for name, plot in plots_of(suites).items():
        (arguments.docs / "plots").mkdir(exist_ok=True)
        plot.draw(*(suites[suite] for suite in plot.suites)).savefig(arguments.docs / "plots" / f"{name}.png", dpi=130)
    saved.write_text(json.dumps(list(suites.values()), indent=1) + "\n", encoding="utf-8")
    page.write_text(text, encoding="utf-8")
    if missing := [suite for suite in SECTIONS if suite not in suites]:
        print(f"Left as they were, for lack of a run: {', '.join(missing)}", file=sys.stderr)


if __name__ == "__main__":
    main()
