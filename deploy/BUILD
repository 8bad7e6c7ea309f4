# One target for each service, so that a change to one's rights retests only that one.
for name in ["device-plugin", "dra-driver", "informer", "orm", "podresources"]:
    files(
        name=f"{name}-rbac",
        sources=["base/common/*.yaml", "base/before-1.36/rbac.yaml", f"base/{name}/rbac.yaml"],
    )

files(name="bases", sources=["base/**/*"])

files(name="components", sources=["components/**/*"])
