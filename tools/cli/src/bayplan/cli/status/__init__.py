"""`bayplan status`: what needs attention, and who holds what."""
