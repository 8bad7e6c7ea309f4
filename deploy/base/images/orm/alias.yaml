apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: bayplan-orm
  annotations: {config.kubernetes.io/local-config: "true"}
