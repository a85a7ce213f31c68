"""Predictions for new arguments: what keeps its posterior, and how the rest is drawn."""
