# bayplan plan -f examples/plan/pods.yaml --sysroot example --config examples/plan/inventory.yaml
apiVersion: apps/v1
kind: Deployment
metadata: {name: trainer}
spec:
  replicas: 2
  selector: {matchLabels: {app: trainer}}
  template:
    metadata: {labels: {app: trainer}}
    spec:
      initContainers:
        - name: fetch
          image: localhost/busybox:sandbox
          resources: {limits: {cpu: 2, memory: 1Gi}}
      containers:
        - name: train
          image: localhost/busybox:sandbox
          resources: {limits: {cpu: 6, memory: 24Gi, example.com/gpu: 1}}
---
apiVersion: v1
kind: Pod
metadata: {name: router}
spec:
  containers:
    - name: forward
      image: localhost/busybox:sandbox
      resources: {limits: {cpu: 10, memory: 4Gi, hugepages-2Mi: 2Gi, example.com/nic: 1}}
---
apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  containers:
    - name: serve
      image: localhost/busybox:sandbox
      resources: {requests: {cpu: 500m, memory: 256Mi}}
---
# Eight CPUs are still free, but no node has six.
apiVersion: v1
kind: Pod
metadata:
  name: database
  annotations: {bayplan.dev/topology-policy: single-numa-node}
spec:
  containers:
    - name: store
      image: localhost/busybox:sandbox
      resources: {limits: {cpu: 6, memory: 8Gi}}
