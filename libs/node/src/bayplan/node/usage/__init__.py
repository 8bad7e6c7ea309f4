"""How much of its hardware each holder uses: for `bayplan top`, for metrics, and for limits.

The service that gave the hardware out measures it: the ORM its exclusive CPUs (`cpus`), and each
door its GPUs (`gpus`), through a *meter* for the card's driver (`meter`). The figures change all
the time, so they are not in reports. `recorder` keeps them in a file that the command asks for.
"""
