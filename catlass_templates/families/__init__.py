"""The built-in kernel families, each with its config and its search space."""
