"""Offers inventory devices as ResourceSlices, and prepares claims through CDI."""
