"""Whether a pod fits on a node, as kube-scheduler decides it, and what is lacking. No I/O."""
