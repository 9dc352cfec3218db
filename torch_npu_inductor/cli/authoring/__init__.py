"""The commands for those who write kernels: `new`, `check` and `trace`."""
