apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rbac.yaml, deployment.yaml, service.yaml, certificate.yaml]
components: [../cluster-service, ../credentials, ../../images]
