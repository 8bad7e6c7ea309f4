"""Run the named benchmarks, or all of them, and print one table. Exits 1 if a target is missed."""

import argparse
import importlib
import sys
from pathlib import Path

from benchmarks.harness import Options, Result

PREFIX = "bench_"
HEADINGS = ("Measure", "bayplan", "Baseline", "Ratio", "Target", "Met")


def row(result: Result) -> tuple[str, ...]:
    compared = result.baseline is not None
    bound, limit = ("≤", result.at_most) if result.at_least is None else ("≥", result.at_least)
    return (
        result.name,
        f"{result.measured:.4g} {result.unit}",
        f"{result.baseline:.4g} {result.unit} ({result.baseline_name})" if compared else "",
        f"{result.figure:.3g}" if compared else "",
        "" if limit is None else f"{bound} {limit:.3g}{'' if compared else f' {result.unit}'}",
        {True: "yes", False: "NO", None: ""}[result.met],
    )


def main() -> None:
    known = sorted(p.stem.removeprefix(PREFIX) for p in Path(__file__).parent.glob(f"{PREFIX}*.py"))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    for peer in ("--generic-device-plugin", "--dra-example-driver", "--dra-driver-cpu", "--dranet"):
        parser.add_argument(peer, type=Path, metavar="BINARY")
    parser.add_argument("--quick", action="store_true", help="only show that they run")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no benchmark {min(unknown)}; there are {', '.join(known)}")
    options = Options(**{k: v for k, v in vars(arguments).items() if k != "names"})
    results = []
    for name in arguments.names or known:
        for result in importlib.import_module(f"benchmarks.{PREFIX}{name}").measure(options):
            print(f"{name}: {'  '.join(row(result))}", file=sys.stderr, flush=True)
            results.append(result)
    for cells in (HEADINGS, ("---",) * len(HEADINGS), *map(row, results)):
        print(f"| {' | '.join(cells)} |")
    sys.exit(any(result.met is False for result in results))


main()
