"""`pci.vfs` and `pci.bind`: makes a physical function's VFs, and binds functions to a driver.

A scan calls a function unhealthy while a change awaits it, so no new pod gets it. `keeper` makes
the change once `obstacles` finds nothing in the way. `changes` records each before it is made, and
undoes them for `--cleanup`. A reboot undoes them too, so the records last only for one boot.
"""
