# All of libs/hardware: a user's own source may import any of it.
service("dra-driver", dependencies=["libs/hardware:src"])
