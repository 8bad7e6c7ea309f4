# These two match nothing, and stay after an uninstall. Once no policy has a ConfigMap for its
# parameter, an API server stops watching ConfigMaps until it restarts (kubernetes#130887). The next
# install's policy would then check names against this install's inventory.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: bayplan-keep-watching-configmaps
spec:
  failurePolicy: Ignore
  paramKind: {apiVersion: v1, kind: ConfigMap}
  matchConstraints:
    resourceRules:
      - {apiGroups: [bayplan.dev], apiVersions: [v1], operations: [CONNECT], resources: [nothing]}
  validations: [{expression: "true"}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: bayplan-keep-watching-configmaps
spec:
  policyName: bayplan-keep-watching-configmaps
  validationActions: [Audit]
