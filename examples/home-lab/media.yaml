apiVersion: apps/v1
kind: Deployment
metadata:
  name: media
spec:
  selector:
    matchLabels: {app: media}
  template:
    metadata:
      labels: {app: media}
    spec:
      securityContext: {runAsUser: 1000, runAsGroup: 1000, runAsNonRoot: true}
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: localhost/busybox:sandbox
          resources:
            limits: {example.com/video: 1, example.com/kvm: 1}
