apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: bayplan-podresources
  annotations: {config.kubernetes.io/local-config: "true"}
