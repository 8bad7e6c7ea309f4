"""generic-device-plugin's configuration (`config`) and its way of finding devices (`source`)."""
