from prometheus_client import Counter, Gauge

DEVICES = Gauge("bayplan_device_plugin_devices", "Advertised ids.", ["resource", "health"])
REGISTERED = Gauge(
    "bayplan_device_plugin_registered", "1 while kubelet watches the resource.", ["resource"]
)
REGISTRATIONS = Counter(
    "bayplan_device_plugin_registrations", "Registrations with kubelet.", ["resource"]
)
ALLOCATIONS = Counter(
    "bayplan_device_plugin_allocations", "Containers that were given devices.", ["resource"]
)
