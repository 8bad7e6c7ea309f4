apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: bayplan-dra-driver
  annotations: {config.kubernetes.io/local-config: "true"}
