apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, credentials.yaml]
components: [../../../base/cluster-service, ../../../base/credentials, ../../../images]
configMapGenerator:
  - name: bayplan-redis-server
    namespace: bayplan-system
    files: [redis.conf]
