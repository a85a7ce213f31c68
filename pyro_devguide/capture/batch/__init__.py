"""Turns a tape into torch code with one call for each batch of like operators."""
