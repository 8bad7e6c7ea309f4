"""The metrics of every driver."""

from prometheus_client import Counter, Gauge

FEATURES = Gauge("bayplan_dra_cluster_feature", "1 where the API server keeps it.", ["feature"])
SLICE_WRITES = Counter("bayplan_dra_slice_writes", "Writes of ResourceSlices.", ["verb"])
