"""The latent values whose moments a fit's checks follow."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_devguide.data.sources import Data

_WATCHED = 2048  # latent values whose moments the checks follow


def watched(data: Data, values: Mapping[str, Tensor]) -> Tensor:
    """An even selection of the values of the latent sites that all rows share, as a vector."""
    parts = [values[name].reshape(-1) for name in shared_sites(data) if name in values]
    if not parts:
        return torch.zeros(0)
    dtype = torch.float64 if parts[0].dtype == torch.float64 else torch.float32
    return thinned(torch.cat([part.to(parts[0].device, dtype) for part in parts]))


def watched_owners(data: Data) -> np.ndarray:
    """The site of each of the `watched` values."""
    return thinned(data.survey.owners(shared_sites(data)))


def thinned(rows: Any) -> Any:
    """The rows that `watched` keeps."""
    return rows[:: math.ceil(len(rows) / _WATCHED) or 1]


def shared_sites(data: Data) -> list[str]:
    """The guide's sites that all rows share."""
    names = data.survey.names("continuous", "discrete")
    return [name for name in names if not data.survey.sites[name].is_inside(data.row_plates)]
