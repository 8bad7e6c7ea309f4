# Real GPUs, through the vendor's CDI spec. On each node, first run:
#   nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml
apiVersion: bayplan.dev/v1alpha1
kind: Inventory
resources:
  - name: example.com/gpu
    expose: dra
    cdi: {kind: nvidia.com/gpu}
