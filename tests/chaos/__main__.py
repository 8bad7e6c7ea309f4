import argparse
import statistics
import sys
from functools import partial

from chaos import __doc__ as description
from chaos import schedule
from chaos.faults import FAULTS
from chaos.stage import staged_cluster

parser = argparse.ArgumentParser(prog="python -m chaos", description=description)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--faults", type=int, default=500)
parser.add_argument("--minutes", type=float, default=float("inf"), help="start no round after this")
parser.add_argument(
    "--only",
    action="append",
    choices=FAULTS,
    metavar="FAULT",
    help="such as 'kill orm'; repeatable",
)
parser.add_argument("--keep-going", action="store_true", help="do not stop at a violation")
arguments = parser.parse_args()
if arguments.faults < 1:
    parser.error("--faults must be at least 1")

print(schedule.RESTARTS, flush=True)
with staged_cluster() as stage:
    outcome = schedule.run(
        stage,
        seed=arguments.seed,
        count=arguments.faults,
        kinds=arguments.only or list(FAULTS),
        minutes=arguments.minutes,
        keep_going=arguments.keep_going,
        say=partial(print, flush=True),
    )

seconds, total = outcome.settle_seconds, outcome.faults.total()
print(
    f"Seed {arguments.seed}: {total} faults of {len(outcome.faults)} kinds in {len(seconds)} "
    f"rounds, {60 * total / outcome.seconds:.0f} a minute.\n"
    f"Containers: {dict(outcome.containers)}. Evictions: {dict(outcome.evictions)}.\n"
    f"Views agreed after {statistics.median(seconds):.1f} s at the median, "
    f"and {max(seconds):.1f} s at most."
)
print("\n".join(outcome.violations) or "No violation.")
sys.exit(bool(outcome.violations))
