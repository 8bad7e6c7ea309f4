"""How the `bayplan` command looks at a node from outside it, with no informer in between.

A *page* is one answer that a node service gives, such as its report. The command forwards a port to
the service's pod and asks for `/inspect/<page>`. Pods on the host's network can reach that port
too, so every request carries a token, and the API server says whether its user may read that node.
The token's audience names the node, so whoever overhears one can use it nowhere else.
"""
