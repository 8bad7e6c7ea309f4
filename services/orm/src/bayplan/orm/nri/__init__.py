"""The Node Resource Interface: how the container runtime asks before it starts a container."""
