# An FPGA, loaded with one of the bitstreams that the inventory lists.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: fpga
spec:
  devices:
    requests:
      - {name: fpga, exactly: {deviceClassName: fpga.example.com}}
    config:
      - opaque:
          driver: devices.bayplan.dev
          parameters: {bitstream: resnet}
---
apiVersion: v1
kind: Pod
metadata:
  name: fpga
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: fpga, resourceClaimName: fpga}
  containers:
    - name: main
      image: localhost/busybox:sandbox
      resources: {claims: [{name: fpga}]}
