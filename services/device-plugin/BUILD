# All of libs/hardware: a user's own source may import any of it.
service("device-plugin", dependencies=["libs/hardware:src"])
