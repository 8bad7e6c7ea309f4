# A node service may patch pods' status in its namespace, so that it can ask kubelet to refresh the
# inventory. This confines it to the pod that its token is bound to, and to one annotation.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: bayplan-own-pod
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}
  matchConditions:
    # In any namespace, so that the policy still holds where an overlay moves the services.
    - name: is-a-node-service
      expression: >-
        request.userInfo.username.matches('^system:serviceaccount:[^:]+:bayplan-(device-plugin|dra-driver|orm)$')
  validations:
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/pod-uid'][?0].orValue('')
        == dyn(oldObject).metadata.uid
      message: a node service may annotate only its own pod
    - expression: >-
        dyn(object).status == dyn(oldObject).status
        && [[dyn(object).metadata, dyn(oldObject).metadata], [dyn(oldObject).metadata, dyn(object).metadata]].all(pair,
          ['labels', 'finalizers'].all(f, !(f in pair[0]) || (f in pair[1] && pair[0][f] == pair[1][f]))
          && (!has(pair[0].annotations) || pair[0].annotations.all(k, k == 'bayplan.dev/sync-requested'
            || (has(pair[1].annotations) && k in pair[1].annotations && pair[0].annotations[k] == pair[1].annotations[k]))))
      message: a node service may change nothing in its pod but the annotation bayplan.dev/sync-requested
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: bayplan-own-pod
spec:
  policyName: bayplan-own-pod
  validationActions: [Deny]
