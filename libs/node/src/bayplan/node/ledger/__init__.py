"""The ledger: a file on each node that keeps one piece of hardware from having two owners.

Terms:

- A *door* is a way in which pods get devices: the device plugin, or DRA.
- An *offer* is a device that a door would hand out under some resource name.
- A *record* says that a device's hardware belongs to that resource and door. An offer that has its
  record is *open*. Any other is *withheld*, and must not be handed out.
- A *holder* is a pod, or a claim, that has been given a device.
- *Hardware* is a set of names: real paths of device nodes, pci:ADDRESS, usb:PORT.
- *Numbers* are the major and minor numbers of device nodes. A running container keeps those that
  it started with, whatever is plugged in under them later.

Whenever its offers or holders change, a door locks the file and applies `rules.settle` to it.
`records` has the file's content, `store` its locks and copies, and `ledger` what a service calls.
"""
