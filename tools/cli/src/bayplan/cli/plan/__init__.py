"""`bayplan plan`: what becomes of pods that are still in files.

`placing` gives the pods in turn to libs/scheduling's simulated nodes, and `view` prints the result.
"""
