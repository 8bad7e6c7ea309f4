apiVersion: v1
kind: Service
metadata:
  name: bayplan-redis
  namespace: bayplan-system
spec:
  selector: {app.kubernetes.io/name: bayplan-redis}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bayplan-redis
  namespace: bayplan-system
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: bayplan-redis}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: bayplan-informer}
