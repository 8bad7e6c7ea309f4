apiVersion: v1
kind: Pod
metadata:
  name: streamer
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: localhost/busybox:sandbox
      resources:
        limits:
          example.com/bandwidth: 60
