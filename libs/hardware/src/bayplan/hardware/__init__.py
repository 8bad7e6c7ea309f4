"""Finds a node's devices and reads its CPU topology.

Terms:

- A *device* is one piece of hardware, or one group that is handed out together (`device`).
- A *source* finds one kind of device, by reading the *host*'s /dev and /sys (`source`, `host`,
  `sources/`).
- A *resource* is the name that pods ask for, with one source. The *inventory* is the operator's
  file of resources (`inventory/`).
- A *door* is how pods get a resource: through the device plugin or through DRA.
- A *replica* lets one more pod share a device. Each replica has an *id*, which kubelet sees.
- A *fault* is the reason why a device is unhealthy. A *probe* is an operator's command that finds
  faults, and a *cordon* is an operator's order to keep new pods off a device.
- The *catalog* is one door's resources with the devices that each has now (`catalog/`).

A service loads the inventory and narrows it to its node. The catalog scans each resource's source
(`scan`), probes the devices' health, and does so again after each hot-plug or edit.

`topology` reads CPUs and NUMA nodes, `cdi` reads and writes CDI specs, and `compat/` takes
generic-device-plugin's configuration. `discover/` writes a first inventory for a machine.
`pci_set_up/` makes VFs and binds drivers; nothing else here changes the host.
"""
