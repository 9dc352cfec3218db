"""Triton kernels on the simulated device."""
