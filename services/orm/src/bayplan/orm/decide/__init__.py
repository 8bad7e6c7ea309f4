"""Where a container goes.

`Admission` builds a `PlacementRequest` for a container that needs a place, looks up the NUMA nodes
of its devices (`locality`), asks resource plugins for hints, has the planner place its pod around
what others hold (`planning`), and commits the result to the state. One pod is decided at a time.
"""
