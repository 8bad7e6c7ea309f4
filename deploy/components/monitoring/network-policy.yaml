apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bayplan-informer-metrics
  namespace: bayplan-system
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: bayplan-informer}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      from: [{namespaceSelector: {}}]
