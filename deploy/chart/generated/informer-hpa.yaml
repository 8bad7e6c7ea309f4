# Written by `make chart` from deploy/components/informer-hpa. Edit that, not this.
objects:
  HorizontalPodAutoscaler/bayplan-informer:
    apiVersion: autoscaling/v2
    kind: HorizontalPodAutoscaler
    metadata: {name: bayplan-informer, namespace: bayplan-system}
    spec:
      behavior:
        scaleDown:
          policies:
          - {periodSeconds: 120, type: Pods, value: 1}
          stabilizationWindowSeconds: 600
      maxReplicas: 20
      metrics:
      - resource:
          name: cpu
          target: {averageValue: 500m, type: AverageValue}
        type: Resource
      minReplicas: 2
      scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: bayplan-informer}
edits: {}
