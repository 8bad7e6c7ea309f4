"""`bayplan plan`: what becomes of pods that are still in files.

The pods go in turn to libs/scheduling's simulated nodes: one empty machine (`placing`), or those
of a `cluster`. `view` prints the result.
"""
