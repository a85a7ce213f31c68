"""A model's log density, and batched draws and predictions given a guide."""
