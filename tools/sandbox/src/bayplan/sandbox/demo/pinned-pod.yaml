apiVersion: v1
kind: Pod
metadata:
  name: pinned-pod
spec:
  containers:
    - name: main
      image: localhost/busybox:sandbox
      resources:
        limits: {cpu: 1, memory: 64Mi}
