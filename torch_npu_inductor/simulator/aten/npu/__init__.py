"""The operators that torch_npu has beyond ATen's."""
