# A GPU with at least 40 GiB, chosen by CEL, that two containers share.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: shared-gpu
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.example.com
          selectors:
            - cel:
                expression: device.attributes["devices.bayplan.dev"].memoryBytes >= 40 * 1024 * 1024 * 1024
---
apiVersion: v1
kind: Pod
metadata:
  name: shared-gpu
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: gpu, resourceClaimName: shared-gpu}
  containers:
    - name: trainer
      image: localhost/busybox:sandbox
      resources: {claims: [{name: gpu}]}
    - name: monitor
      image: localhost/busybox:sandbox
      resources: {claims: [{name: gpu}]}
