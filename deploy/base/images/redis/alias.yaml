apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: redis:7.2
  annotations: {config.kubernetes.io/local-config: "true"}
---
# For the Job. The version keeps it apart from the informer's own alias.
apiVersion: apiregistration.k8s.io/v1beta1
kind: APIService
metadata:
  name: bayplan-informer
  annotations: {config.kubernetes.io/local-config: "true"}
