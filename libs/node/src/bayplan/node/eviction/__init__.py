"""Evicts pods so that their controllers replace them, within limits that keep this from doing harm.

A service tells its `Evictor` which pods it wants replaced. Each is evicted once its trouble has
lasted long enough, and only if all of these allow it:

1. It has a controller, and is not a static pod.
2. The *back-off*: if it replaced a pod that was evicted from this node, a pause has passed.
3. Its disruption budgets.
4. The *cluster's limit*: few pods that were evicted over the same resource are still unreplaced.

A pod that stays is reported, with the reason, as an Event and as needing attention.
"""
