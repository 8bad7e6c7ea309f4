# Offers /dev/net/tun, which every Linux node has, to ten pods on each node.
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
resources:
  - name: example.com/tun
    replicas: 10
    paths: [{path: /dev/net/tun, fileMode: 0666}]   # so that a container need not be root
