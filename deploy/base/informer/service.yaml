apiVersion: v1
kind: Service
metadata:
  name: bayplan-informer
  namespace: bayplan-system
  labels: {app.kubernetes.io/name: bayplan-informer}
spec:
  selector: {app.kubernetes.io/name: bayplan-informer}
  ports:
    - {name: grpc, port: 7443, targetPort: grpc}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bayplan-informer
  namespace: bayplan-system
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: bayplan-informer}
  policyTypes: [Ingress, Egress]
  ingress:
    # Subscribers and node services may be anywhere; each needs a token.
    - ports: [{port: 7443}]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53}]
    # A policy cannot select the API server, only the ports that it usually has.
    - ports: [{port: 443}, {port: 6443}, {port: 8443}, {port: 16443}]
