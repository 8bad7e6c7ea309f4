"""What the ORM knows: which pod holds what (`node_state`), and what runs (`workloads`).

- A *record* is one pod's latest decision. `NodeState` holds the records, and only its methods
  change them. `Store` keeps a copy on disk.
- The *shared pool* is every CPU that no record holds.
- An *instance* is one run of a container. A restart makes another.
- An instance is *exempt* if it ran before the mode was on. It stays in the shared pool.
"""
