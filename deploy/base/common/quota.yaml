# It limits nothing. GKE admits a critical pod only to a namespace that has a quota for its class.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: bayplan-node-services
  namespace: bayplan-system
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}
