apiVersion: v1
kind: Namespace
metadata:
  name: bayplan-system
  labels:
    # The node services mount host paths.
    pod-security.kubernetes.io/enforce: privileged
