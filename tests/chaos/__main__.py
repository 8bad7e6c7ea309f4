import argparse
import statistics
import sys
from functools import partial

from chaos import __doc__ as description
from chaos import schedule
from chaos.stage import staged_node

parser = argparse.ArgumentParser(prog="python -m chaos", description=description)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--faults", type=int, default=500)
arguments = parser.parse_args()

with staged_node() as node:
    say = partial(print, flush=True)
    outcome = schedule.run(node, seed=arguments.seed, count=arguments.faults, say=say)

seconds = outcome.settle_seconds
print(
    f"Seed {arguments.seed}: {outcome.faults.total()} faults of {len(outcome.faults)} kinds in "
    f"{len(seconds)} rounds. Containers: {dict(outcome.containers)}. Views agreed after "
    f"{statistics.median(seconds):.1f} s at the median and {max(seconds):.1f} s at most."
)
print("\n".join(outcome.violations) or "No violation.")
sys.exit(bool(outcome.violations))
