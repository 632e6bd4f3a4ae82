"""Print the tables of docs/benchmarks.md: python -m benchmarks.convex DATA [TABLE]"""

import argparse
from pathlib import Path

from benchmarks.convex import methods, speed, variants
from benchmarks.convex.measure import OPTIMA, Case
from benchmarks.convex.problems import PROBLEMS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the data folder: see docs/benchmark-data.md")
    parser.add_argument(
        "table", choices=["peers", "methods", "ablation"], nargs="?", default="peers"
    )
    parser.add_argument("--only", nargs="+", choices=OPTIMA, default=list(OPTIMA))
    parser.add_argument("--cache", type=Path, help="a folder that keeps the peers' tuned settings")
    parser.add_argument("--figure", type=Path, default=Path("docs/figures/convex.png"))
    options = parser.parse_args()
    cases = (Case(name, PROBLEMS[name](options.folder)) for name in options.only)

    if options.table == "peers":
        speed.against_peers(cases, options.cache, options.figure)
    elif options.table == "methods":
        methods.every_method(cases)
    else:
        variants.ablation(cases)


if __name__ == "__main__":
    main()
