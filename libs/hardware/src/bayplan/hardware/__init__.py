"""The machine's topology, the inventory, device sources and CDI."""
