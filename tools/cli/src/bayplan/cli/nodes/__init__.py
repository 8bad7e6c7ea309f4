"""What the nodes report, and the three ways to read it.

`reading` picks the way: the informer where it knows enough, else each node's services through a
port-forward (`direct`), else this node's own `sockets`. Each gives NodeReports (`reports`), from
which `figures` and `attention` work out what is free and what is wrong.
"""
