"""The built-in template: csrc/kernels/gemm.h, a module for each of its parts, and its tilings."""
