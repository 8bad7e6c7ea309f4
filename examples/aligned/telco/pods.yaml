# Each pod gets four CPUs, its memory, its huge pages and two VFs, all on one NUMA node.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: dataplane
spec:
  spec:
    devices:
      requests:
        - name: cpus
          exactly:
            deviceClassName: cpus.bayplan.dev
            # A capacity's name cannot have a hyphen.
            capacity: {requests: {cpu: "4", memory: 1Gi, hugepages_2Mi: 1Gi}}
        - name: vfs
          exactly: {deviceClassName: vf.example.com, count: 2}
      constraints:
        - matchAttribute: resource.kubernetes.io/numaNode
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: upf
spec:
  replicas: 2
  # A new pod could not start beside the old ones on nodes that they fill.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector:
    matchLabels: {app: upf}
  template:
    metadata:
      labels: {app: upf}
    spec:
      terminationGracePeriodSeconds: 1
      resourceClaims:
        - {name: dataplane, resourceClaimTemplateName: dataplane}
      containers:
        - name: main
          image: localhost/busybox:sandbox
          resources:
            claims: [{name: dataplane}]
            # The claim's amounts again, so that the scheduler counts them against the whole node.
            limits: {cpu: 4, memory: 1Gi, hugepages-2Mi: 1Gi}
        # It names no claim, so it runs in the shared pool.
        - name: metrics
          image: localhost/busybox:sandbox
          resources:
            requests: {cpu: 100m, memory: 32Mi}
