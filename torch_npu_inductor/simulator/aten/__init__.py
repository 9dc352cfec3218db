"""ATen's and torch_npu's operators on the simulated device."""
