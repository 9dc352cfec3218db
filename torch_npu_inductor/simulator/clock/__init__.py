"""How long operators and Triton kernels take, in simulated time."""
