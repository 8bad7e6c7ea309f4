"""Places containers on CPUs and memory beside their devices, and enforces it."""
