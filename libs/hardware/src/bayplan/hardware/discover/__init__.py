"""`bayplan discover`: writes a first inventory for a machine.

A *suggestion* is one resource that the machine could offer. `on_usb`, `on_pci` and `in_dev` make
them, most specific first, and `leftovers` has a word for everything else. `survey` scans each
suggestion as a service would, and keeps it only if it matches hardware that no earlier one has; so
the result is valid as it stands. That much runs on the node. `render` then writes the YAML,
wherever the command runs.
"""
