"""What the scheduler is shown: each device's entries in the ResourceSlices, and the classes."""
