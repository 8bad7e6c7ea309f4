# Devices, as extended resources or through DRA. No Redis, no informer and no CPU pinning.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base/common
  - ../../base/device-plugin
  - ../../base/dra-driver
components:
  # - ../../components/open-devices
  # - ../../components/k0s
  # - ../../components/microk8s
  # - ../../components/talos
  # - ../../components/openshift
