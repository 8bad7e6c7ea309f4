apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, credentials.yaml, ../../../base/images/redis]
components: [../../../base/cluster-service, ../../../base/credentials]
configMapGenerator:
  - name: bayplan-redis-server
    namespace: bayplan-system
    files: [redis.conf]
