apiVersion: v1
kind: Pod
metadata:
  name: plugin-pod
spec:
  containers:
    - name: main
      image: localhost/busybox:sandbox
      resources:
        limits: {example.com/fuse: 1}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: tun
spec:
  devices:
    requests:
      - name: tun
        exactly: {deviceClassName: tun.example.com}
---
apiVersion: v1
kind: Pod
metadata:
  name: claim-pod
spec:
  resourceClaims:
    - {name: tun, resourceClaimName: tun}
  containers:
    - name: main
      image: localhost/busybox:sandbox
      resources:
        claims: [{name: tun}]
