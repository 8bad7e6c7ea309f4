# Devices, as extended resources or through DRA. No Redis, no informer and no CPU pinning.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base/common
  - ../../base/device-plugin
  - ../../base/dra-driver
components:
  # Kubernetes 1.35 and older need this one.
  # - ../../components/before-1.36
  # - ../../components/network
  # - ../../components/open-devices
  # - ../../components/k0s
  # - ../../components/microk8s
  # - ../../components/talos
  # - ../../components/openshift
