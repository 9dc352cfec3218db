"""Builds C++ into shared libraries, and keeps those. It imports no torch."""
