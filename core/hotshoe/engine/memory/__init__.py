"""What fits on a device, worked out before anything is allocated."""
