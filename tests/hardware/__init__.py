"""Tests in an emulated machine, where real kernel drivers run the devices.

`python -m hardware` boots the guest and runs pytest in it. The cases are in files named check_*.py,
so that plain pytest passes them by. Those in short/ need no Kubernetes, and CI runs them. Those in
cluster/ start a node. `machine` says what the guest has, and `lab` lets a case plug and pull it.
"""
