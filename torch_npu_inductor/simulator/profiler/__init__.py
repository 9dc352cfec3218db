"""torch_npu's profiler on the simulated device."""
