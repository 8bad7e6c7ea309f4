apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: bayplan-informer
  namespace: bayplan-system
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: bayplan-informer}
  minReplicas: 2
  maxReplicas: 20
  metrics:
    # A replica is one event loop, so half a core leaves it room to take over a neighbour's nodes.
    - type: Resource
      resource:
        name: cpu
        target: {type: AverageValue, averageValue: 500m}
  behavior:
    # Each change moves nodes between replicas.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
