"""Would this pod fit on this node, with which devices, and if not, what is lacking. No I/O.

Terms:

- An *option* is one way to meet a request of a claim: the request itself, or an entry of its
  `firstAvailable`, with the node's devices that it selects.
- A *pick* is one device, chosen for one request.
- A *lack* is a reason why the pod does not fit. A *doubt* is something that cannot be told here.

`Scheduler.fit` checks the node (`filters`), then rules out what plainly cannot be met
(`diagnosis`), then tries devices in kube-scheduler's order, with backtracking (`search`). Tests
hold its verdicts and picks to the real one. `admission` adds what kubelet and the ORM then do.
"""

from bayplan.scheduling.inputs import NewPod, Node, NodeRules, pod_requests
from bayplan.scheduling.scheduler import Scheduler
from bayplan.scheduling.verdict import Lack, Pick, Verdict, figure

__all__ = [
    "Lack",
    "NewPod",
    "Node",
    "NodeRules",
    "Pick",
    "Scheduler",
    "Verdict",
    "figure",
    "pod_requests",
]
