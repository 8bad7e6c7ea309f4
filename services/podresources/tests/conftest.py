from testkit.holdings import wire_node  # noqa: F401
