"""Finds out which dimensions of a run's tensors are one axis, from the operators that join them."""
