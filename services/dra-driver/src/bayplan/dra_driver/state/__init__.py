"""What the driver knows: the prepared claims, the devices on offer, and the node's pods."""
