# For OpenShift and OKD. List it after redis and jaeger.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [rights.yaml]
patches:
  # OpenShift gives these pods a user from their namespace's range, and refuses any other.
  - target: {kind: Deployment|Job, labelSelector: app.kubernetes.io/part-of=bayplan}
    patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: any
      spec:
        template:
          spec:
            securityContext: {runAsUser: null, runAsGroup: null, fsGroup: null}
