# From the node's loopback to its address. The probes follow.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: main
          env:
            - {name: HTTP_HOST, value: null, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          readinessProbe: {httpGet: {host: null}}
          livenessProbe: {httpGet: {host: null}}
