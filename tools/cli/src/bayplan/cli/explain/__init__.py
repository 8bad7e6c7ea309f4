"""`bayplan explain`: what one pod got and why, or what stands in its way.

`gathering` collects the facts: the pod (`lookup`, or `owners` for a workload's name), the cluster's
DeviceClasses and slices (`dra_objects`) and the nodes' reports. `story` turns them into an
Explanation with no further I/O, and `view` prints it. An *obstacle* is one reason why the pod does
not run, with what would remove it: `obstacles` finds them, helped by `doors`, `selectors`, `stock`
and `alignment`. `elsewhere` names the nodes that have room.
"""
