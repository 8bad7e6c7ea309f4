"""Where a pod's CPUs and memory should go, and why. No I/O."""
