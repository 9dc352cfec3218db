"""Matmuls and the work around them as a graph, whatever kernel computes it."""
