"""`bayplan align`: rewrites workloads to claim their CPUs beside their devices."""
