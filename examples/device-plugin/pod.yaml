# Asks for a device of the sandbox's default inventory.
apiVersion: v1
kind: Pod
metadata:
  name: fuse
spec:
  containers:
    - name: main
      image: localhost/busybox:sandbox
      resources:
        limits: {example.com/fuse: 1}
