# Kubernetes 1.30 has no DeviceClasses. These two objects stand in for one, for example.com/nic.
apiVersion: resource.k8s.io/v1alpha2
kind: ResourceClassParameters
metadata:
  name: nic.example.com
  namespace: default
filters:
  - driverName: devices.bayplan.dev
    namedResources: {selector: 'attributes.string["resource"] == "example.com/nic"'}
---
apiVersion: resource.k8s.io/v1alpha2
kind: ResourceClass
metadata:
  name: nic.example.com
driverName: devices.bayplan.dev
structuredParameters: true
parametersRef:
  apiGroup: resource.k8s.io
  kind: ResourceClassParameters
  name: nic.example.com
  namespace: default
---
apiVersion: resource.k8s.io/v1alpha2
kind: ResourceClaim
metadata:
  name: nic
spec:
  resourceClassName: nic.example.com
---
apiVersion: v1
kind: Pod
metadata:
  name: nic
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: nic, source: {resourceClaimName: nic}}
  containers:
    - name: main
      image: localhost/busybox:sandbox
      resources: {claims: [{name: nic}]}
