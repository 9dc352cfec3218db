"""Runs choices on a device: verifies them, times them, and survives them."""
