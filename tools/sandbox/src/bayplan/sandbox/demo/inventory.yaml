apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement:
  mode: all
  reservedCpus: "0"
resources:
  - name: example.com/fuse
    paths: [/dev/fuse]
  - name: example.com/tun
    expose: dra
    paths: [/dev/net/tun]
