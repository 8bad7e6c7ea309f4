# Each workload's own policy lets through what it needs. None applies to the node services, which
# are on the host's network.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bayplan-deny-by-default
  namespace: bayplan-system
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: bayplan}
  policyTypes: [Ingress, Egress]
