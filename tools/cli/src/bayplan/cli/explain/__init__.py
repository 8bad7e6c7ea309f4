"""`bayplan explain`: what one pod got and why, or what stands in its way."""
