"""Each module has `measure(options)`, which yields Results. `make bench` runs them all."""
