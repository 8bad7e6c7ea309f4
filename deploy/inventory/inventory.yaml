# What bayplan offers; docs/inventory.md explains it. Edit it and apply again: the services pick
# up the change within seconds, and nothing restarts.
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
placement:
  mode: annotated
resources:
  # - name: example.com/serial
  #   paths: [/dev/ttyUSB*]
  # - name: example.com/fuse
  #   paths: [/dev/fuse]
  #   replicas: 10
