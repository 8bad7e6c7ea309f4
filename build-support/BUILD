# The PEXes are for nodes, so they hold Linux wheels whichever machine builds them.
file(name="platform", source="linux-" + env("BAYPLAN_ARCH", "amd64") + ".json")
