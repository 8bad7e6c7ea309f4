"""The side that the scheduler sees: ResourceSlices and DeviceClasses."""
