"""Makes the node agree with the state, and gives every CPU back at an uninstall.

`Enforcer` takes a `CpuLayout` of the state and hands it to each `HostController`: `cpusets`, then
`interrupts`. A new kind of enforcement is one more controller.
"""
