# The defaults run the device plugin and the DRA driver, and offer no device.

image:
  # Images are named REGISTRY/bayplan-SERVICE:TAG.
  registry: localhost
  # Without it: the chart's appVersion.
  tag: ""
  pullPolicy: ""
  # Names of Secrets.
  pullSecrets: []

# What to offer: the text of an inventory (--set-file inventory=inventory.yaml), or its keys as
# values. Helm reads 0403 as the number 259, so in the second form ids must be quoted.
inventory:

# Each service, Redis and Jaeger also take these keys:
#   resources, nodeSelector, affinity, podAnnotations, podLabels   merged over the defaults
#   tolerations                                                    in place of the defaults
#   extraArgs, extraEnv, extraVolumes, extraVolumeMounts           added
#   image                                                          a whole reference
devicePlugin:
  enabled: true
draDriver:
  enabled: true
# Places containers on CPUs and memory beside their devices.
orm:
  enabled: false
# Answers "who holds what" on each node.
podresources:
  enabled: false
# Keeps the whole cluster's view. It needs Redis to see the nodes' reports.
informer:
  enabled: false
  # Without it, an upgrade leaves the number as it is.
  replicas:
  # From 2 to 20 replicas by CPU use. It needs Redis and metrics-server.
  autoscaling: false
  # Stand-ins for the kinds that the informer writes. Never install them over upstream's.
  crds: false

# The informer's cache. With either kind, the node services send the informer their reports.
redis:
  enabled: false
  # In place of that Redis, one of your own. The password goes in the Secret bayplan-redis-informer,
  # under the key `password`.
  external:
    informerUrl: ""

# A Jaeger that keeps recent traces in memory.
jaeger:
  enabled: false
# In place of that Jaeger, an OTLP gRPC collector of your own, such as http://otel.monitoring:4317.
tracing:
  endpoint: ""

monitoring:
  # Opens the metrics ports, and adds ConfigMaps for Prometheus and Grafana.
  enabled: false
  # For the Prometheus Operator. Either one also turns on `enabled`.
  podMonitor: false
  prometheusRule: false
  # For those two objects, so that your Prometheus selects them.
  labels: {}

# Each node's services see only that node's pods, claims and slices. Without a value, it is on from
# Kubernetes 1.36, which is the first that can.
actAsNode:
# For an inventory that moves interfaces, makes or binds VFs, or steers interrupts. It makes the DRA
# driver privileged.
network: false
# For GPUs: NVML, shares of memory that hold, and `bayplan top`. Makes the device plugin and the DRA
# driver privileged, and shows them the node's processes.
gpu: false
# Makes the device plugin and the DRA driver privileged, for probes and sources that open a device.
openDevices: false
# Such as /var/lib/k0s/kubelet, or /var/snap/microk8s/common/var/lib/kubelet.
kubeletDir: /var/lib/kubelet
# talos or openshift. Others need nothing.
distribution: ""
