"""The plugins that a node gets unless others are asked for."""

from collections.abc import Mapping
from types import MappingProxyType

from bayplan.informer.plugin import Plugin
from bayplan.informer.plugins.kubelet import kubelet_informer
from bayplan.informer.plugins.metric import node_metric_informer
from bayplan.informer.plugins.pods import pods_informer
from bayplan.informer.plugins.reports import reports_informer
from bayplan.informer.plugins.topology import device_informer, node_topo_informer
from bayplan.informer.plugins.watched import node_informer, node_slo_informer, pvc_informer

DEFAULT_PLUGINS: Mapping[str, Plugin] = MappingProxyType(
    {
        "nodeInformer": node_informer,
        "kubeletInformer": kubelet_informer,
        "podsInformer": pods_informer,
        "pvcInformer": pvc_informer,
        "nodeSLOInformer": node_slo_informer,
        "reportsInformer": reports_informer,
        "nodeMetricInformer": node_metric_informer,
        "nodeTopoInformer": node_topo_informer,
        "deviceInformer": device_informer,
    }
)
