"""Makes containers' cgroups agree with the state, and gives every CPU back at an uninstall."""
