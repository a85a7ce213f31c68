"""The package's warnings, the errors that mean a bad value, and parts of messages."""

import re
from collections.abc import Iterable

import torch

INVALID = (ValueError, FloatingPointError, torch.linalg.LinAlgError)
"""What a model raises at a bad value, which another draw or point may not have."""

MODEL_FAULTS = (RuntimeError, ValueError, IndexError, AssertionError)
"""What it raises at arguments that it was not written for."""

_MOST_NAMES = 3

# The CPU's allocator and CUDA's libraries raise a plain RuntimeError.
_MACHINE_FAULT = re.compile(
    r"can't allocate memory|not enough memory|out of memory|bad_alloc"
    r"|(CUDA|HIP|cuDNN|cusolver|cuFFT) error"
)


class CaptureWarning(UserWarning):
    """A model runs eagerly: its results are right, but slow. The message names the cause."""


class FitWarning(UserWarning):
    """The fit may be far from the posterior."""


def raise_if_machine_fault(error: BaseException) -> None:
    """Call before taking a ``RuntimeError`` for the fault of a value or a model."""
    if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError) or (
        type(error) is RuntimeError and _MACHINE_FAULT.search(str(error))
    ):
        raise error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def listed(names: Iterable[str]) -> str:
    """The first few distinct names, as in ``'a', 'b', 'c' and 5 more``."""
    shown = [repr(name) for name in dict.fromkeys(names)] or ["the latent sites"]
    if len(shown) > _MOST_NAMES:
        shown[_MOST_NAMES:] = [f"{len(shown) - _MOST_NAMES:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
