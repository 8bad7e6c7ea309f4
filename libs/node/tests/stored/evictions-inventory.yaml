apiVersion: bayplan.dev/v1alpha1
kind: Inventory
resources:
  - name: example.com/stick
    paths: [/dev/by-id/*]
    probe: {command: "true"}
    onLoss: {action: evict}
