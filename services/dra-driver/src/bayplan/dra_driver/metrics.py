"""The driver's own metrics."""

from prometheus_client import Counter, Gauge

DEVICES = Gauge("bayplan_dra_devices", "Physical devices on offer.", ["resource", "healthy"])
CLAIMS = Gauge("bayplan_dra_claims", "Claims that hold devices on this node.")
PROBLEMS = Gauge("bayplan_dra_problems", "Problems in the report that an operator should see to.")
OPERATIONS = Counter(
    "bayplan_dra_claim_operations", "Claims prepared and unprepared.", ["operation", "outcome"]
)
OVERRUNS = Counter(
    "bayplan_gpu_overruns", "Containers ended for using more than their share.", ["resource"]
)
REPAIRS = Counter(
    "bayplan_dra_repairs", "Specs rewritten, claims recovered or reclaimed.", ["kind"]
)
