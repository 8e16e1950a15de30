"""What stands in for a device, a driver or a part of Windows."""
