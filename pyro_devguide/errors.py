"""The package's warnings, and the errors that mean a bad value."""

import torch

INVALID = (ValueError, FloatingPointError, torch.linalg.LinAlgError)
"""What a model raises at a bad value, which another draw or point may not have."""


class CaptureWarning(UserWarning):
    """A model runs eagerly: its results are right, but slow. The message names the cause."""


class FitWarning(UserWarning):
    """The fit may be far from the posterior."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
