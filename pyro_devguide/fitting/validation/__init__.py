"""Cross-validation: how well a fit predicts observations that it has not seen."""
