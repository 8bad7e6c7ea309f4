apiVersion: apps/v1
kind: Deployment
metadata:
  name: zigbee
spec:
  # There is one stick, so a rolling update would wait for a second for ever.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: zigbee}
  template:
    metadata:
      labels: {app: zigbee}
    spec:
      securityContext: {runAsUser: 1000, runAsGroup: 1000, runAsNonRoot: true}
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: localhost/busybox:sandbox
          resources:
            limits: {example.com/zigbee: 1}
