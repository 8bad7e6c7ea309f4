apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rbac.yaml, daemonset.yaml]
components: [../node-service, ../not-pruned, ../../images]
