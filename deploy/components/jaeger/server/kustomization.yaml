apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml]
components: [../../../base/cluster-service, ../../../images]
configMapGenerator:
  - name: bayplan-jaeger
    namespace: bayplan-system
    files: [config.yaml]
