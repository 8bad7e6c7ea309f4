"""What every service must agree on about a node: its pods, their claims, and who holds what."""
