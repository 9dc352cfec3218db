"""Keeps Inductor and torch_npu from changing what a graph on `npu` computes."""
