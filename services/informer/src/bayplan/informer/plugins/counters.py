"""The metrics that several plugins count in."""

from prometheus_client import Counter

POLLS = Counter("bayplan_informer_kubelet_polls", "Polls of kubelets.", ["path", "outcome"])
WRITES = Counter("bayplan_informer_writes", "Custom resources written.", ["resource"])
