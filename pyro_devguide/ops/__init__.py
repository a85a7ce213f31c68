"""Tensor operations that torch lacks."""

from pyro_devguide.ops.distance import cdist
