# One pod on both sockets. Each worker has a GPU, a NIC and four CPUs of one NUMA node.
# Another vendor's class works in place of these two, if its devices have the numaNode attribute.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: worker
spec:
  spec:
    devices:
      requests:
        - {name: gpu, exactly: {deviceClassName: gpu.example.com}}
        - {name: nic, exactly: {deviceClassName: vf.example.com}}
        - name: cpus
          exactly:
            deviceClassName: cpus.bayplan.dev
            capacity: {requests: {cpu: "4", memory: 8Gi}}
      constraints:
        - matchAttribute: resource.kubernetes.io/numaNode
---
apiVersion: v1
kind: Pod
metadata:
  name: training
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: first, resourceClaimTemplateName: worker}
    - {name: second, resourceClaimTemplateName: worker}
  initContainers:
    # It borrows the first worker's CPUs, and none of its devices.
    - name: download
      image: localhost/busybox:sandbox
      command: ["true"]
      resources:
        claims: [{name: first, request: cpus}]
  containers:
    - name: worker-0
      image: localhost/busybox:sandbox
      resources:
        claims: [{name: first}]
        limits: {cpu: 4, memory: 8Gi}
    - name: worker-1
      image: localhost/busybox:sandbox
      resources:
        claims: [{name: second}]
        limits: {cpu: 4, memory: 8Gi}
