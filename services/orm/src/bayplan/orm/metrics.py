"""The ORM's metrics."""

from prometheus_client import Counter, Gauge, Histogram

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 2)

HANDLER_SECONDS = Histogram(
    "bayplan_orm_handler_seconds", "Time taken to answer the runtime.", ["event"], buckets=_BUCKETS
)
HANDLER_FAILURES = Counter(
    "bayplan_orm_handler_failures", "Calls that the runtime went on from unaided.", ["event"]
)
NRI_CONNECTED = Gauge("bayplan_orm_nri_connected", "1 while synchronised with the runtime.")
DECISIONS = Counter("bayplan_orm_decisions", "Pods planned.", ["outcome"])
CPUS = Gauge("bayplan_orm_cpus", "CPUs by use.", ["use"])
CGROUP_WRITES = Counter("bayplan_orm_cgroup_writes", "Containers whose cpuset was changed.")
CGROUP_DRIFT = Counter("bayplan_orm_cgroup_drift", "Cpusets put right after others changed them.")
CGROUP_ERRORS = Counter("bayplan_orm_cgroup_errors", "Cgroups that could not be changed.")
INTRUSIONS = Counter(
    "bayplan_orm_intrusions", "Pods that started unaided on other pods' exclusive CPUs."
)
INTERRUPT_WRITES = Counter("bayplan_orm_interrupt_writes", "Interrupts whose mask was changed.")
UNMOVABLE_INTERRUPTS = Gauge("bayplan_orm_unmovable_interrupts", "Those that cannot be steered.")
CHECKPOINT_ERRORS = Counter("bayplan_orm_checkpoint_errors", "Failures to load or save state.")
PLUGIN_ERRORS = Counter(
    "bayplan_orm_plugin_errors", "Failed calls to resource plugins.", ["resource", "method"]
)
ADD_POD_TIMEOUTS = Counter(
    "bayplan_orm_add_pod_timeout", "Decisions made without a look-up or plugin that was late."
)
DELETE_POD_TIMEOUTS = Counter(
    "bayplan_orm_delete_pod_timeout", "RemovePod calls that a plugin did not answer in time."
)
TOPOLOGY_RESOURCE_FAILURES = Counter(
    "bayplan_orm_get_topology_aware_resource_fail", "Failures to learn what a container holds."
)
TOPOLOGY_ALLOCATABLE_FAILURES = Counter(
    "bayplan_orm_get_topology_aware_allocatable_resource_fail",
    "Failures to learn what a plugin can give.",
)
UPDATE_FAILURES = Counter(
    "bayplan_orm_update_allocated_resources_fail", "Reconciliations that ended in an error."
)
