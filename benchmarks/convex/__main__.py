"""Print tables about the nine convex problems: python -m benchmarks.convex DATA TABLE ..."""

import argparse
from pathlib import Path

from benchmarks.convex import calls, methods
from benchmarks.convex.measure import OPTIMA, Case
from benchmarks.convex.problems import PROBLEMS

TABLES = {
    "passes": calls.passes,
    "seconds": calls.seconds,
    "methods": methods.every_method,
    "unwhitened": methods.unwhitened,
    "whitened": methods.whitened,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the data folder: see docs/benchmark-data.md")
    parser.add_argument("tables", choices=TABLES, nargs="+")
    parser.add_argument("--only", nargs="+", choices=OPTIMA, default=list(OPTIMA))
    options = parser.parse_args()
    cases = [Case(name, PROBLEMS[name](options.folder), OPTIMA[name]) for name in options.only]

    for table in options.tables:
        TABLES[table](cases)


if __name__ == "__main__":
    main()
