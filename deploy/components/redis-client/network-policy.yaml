apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bayplan-informer-to-redis
  namespace: bayplan-system
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: bayplan-informer}
  policyTypes: [Egress]
  egress:
    # Redis, Redis over TLS as hosted services offer it, and Sentinel.
    - ports: [{port: 6379}, {port: 6380}, {port: 26379}]
