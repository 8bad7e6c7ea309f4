# A NIC and a GPU under the same PCIe root.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: gpu-beside-nic
spec:
  devices:
    requests:
      - {name: gpu, exactly: {deviceClassName: gpu.example.com}}
      - {name: nic, exactly: {deviceClassName: nic.example.com}}
    constraints:
      - matchAttribute: resource.kubernetes.io/pcieRoot
---
apiVersion: v1
kind: Pod
metadata:
  name: gpu-beside-nic
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: pair, resourceClaimName: gpu-beside-nic}
  containers:
    - name: main
      image: localhost/busybox:sandbox
      resources: {claims: [{name: pair}]}
