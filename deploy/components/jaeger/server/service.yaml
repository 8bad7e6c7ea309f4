# The UI has no login, so it is reached only by port-forward, which RBAC guards.
apiVersion: v1
kind: Service
metadata:
  name: bayplan-jaeger
  namespace: bayplan-system
spec:
  selector: {app.kubernetes.io/name: bayplan-jaeger}
  ports:
    - {name: otlp, port: 4317, targetPort: otlp}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bayplan-jaeger
  namespace: bayplan-system
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: bayplan-jaeger}
  policyTypes: [Ingress]
  ingress:
    # The node services call from their nodes' addresses, which no selector matches.
    - ports: [{port: 4317}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bayplan-informer-to-jaeger
  namespace: bayplan-system
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: bayplan-informer}
  policyTypes: [Egress]
  egress:
    - ports: [{port: 4317}]
      to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: bayplan-jaeger}
