"""`bayplan explain`: what one pod got and why, or what stands in its way.

`gathering` collects the facts: the pod (`lookup`, or `owners` for a workload's name) and the nodes.
`story` turns them into an Explanation with no further I/O, and `view` prints it. An *obstacle* is
one reason why the pod does not run, with what would remove it: `obstacles` words those that
libs/scheduling finds, and `complaints` those that the pod's own status shows.
"""
