"""Prints scheduled kernels as C."""
