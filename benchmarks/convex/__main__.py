"""Print tables about the nine convex problems: python -m benchmarks.convex DATA [TABLE ...]"""

import argparse
from pathlib import Path

from benchmarks.convex import calls, methods, speed, variants
from benchmarks.convex.measure import OPTIMA, Case
from benchmarks.convex.problems import PROBLEMS

TABLES = {
    "passes": calls.passes,
    "seconds": calls.seconds,
    "peers": speed.against_peers,
    "ablation": variants.ablation,
    "methods": methods.every_method,
    "unwhitened": methods.unwhitened,
    "whitened": methods.whitened,
    "control-variate": methods.control_variate,
    "audit": methods.audit,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the data folder: see docs/benchmark-data.md")
    parser.add_argument("tables", choices=TABLES, nargs="*", default="peers")
    parser.add_argument("--only", nargs="+", choices=OPTIMA, default=list(OPTIMA))
    parser.add_argument("--cache", type=Path, help="a folder that keeps the peers' tuned settings")
    parser.add_argument("--figure", type=Path, default=Path("docs/figures/convex.png"))
    options = parser.parse_args()
    cases = [Case(name, PROBLEMS[name](options.folder), OPTIMA[name]) for name in options.only]

    for table in ["peers"] if options.tables == "peers" else options.tables:
        TABLES[table](cases, *((options.cache, options.figure) if table == "peers" else ()))


if __name__ == "__main__":
    main()
