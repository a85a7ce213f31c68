"""Pyro's optimisers as formulas that run inside a captured step."""
