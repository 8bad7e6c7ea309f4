# All of libs/hardware: sources are imported by name, and a user's own may import any of it.
service("device-plugin", dependencies=["libs/hardware/src"])
