"""A client of the Node Resource Interface, by which the container runtime consults plugins.

Subclass `Plugin`, override the calls that you need, and run it. The runtime makes one call at a
time and waits for each, by default for 2 s. NRI fails open: while a plugin is away or late, the
runtime goes on without it.
"""

from bayplan.node.nri.connection import CallError
from bayplan.node.nri.messages import cgroup_of, network_namespace
from bayplan.node.nri.plugin import Plugin

__all__ = ["CallError", "Plugin", "cgroup_of", "network_namespace"]
