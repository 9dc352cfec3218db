"""The commands that examine a machine: `doctor` and `selftest`."""
