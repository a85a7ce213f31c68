"""From files, inline values and functions to the arguments of a model."""
