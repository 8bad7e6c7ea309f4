# The five services and Redis. docs/deploying.md describes the components.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base/common
  - ../../base/device-plugin
  - ../../base/dra-driver
  - ../../base/orm
  - ../../base/podresources
  - ../../base/informer
components:
  - ../../components/redis
  # - ../../components/jaeger
  # - ../../components/monitoring
  # - ../../components/informer-hpa
  # - ../../components/crds
  # Kubernetes 1.35 and older need this one.
  # - ../../components/before-1.36
  # - ../../components/network
  # - ../../components/open-devices
  # - ../../components/k0s
  # - ../../components/microk8s
  # - ../../components/talos
  # - ../../components/openshift
