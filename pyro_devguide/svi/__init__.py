"""One training step, eager or captured."""

from pyro_devguide.svi.block import BlockSVI as BlockSVI
from pyro_devguide.svi.jit import (
    JitTrace_ELBO,
    JitTraceEnum_ELBO,
    JitTraceGraph_ELBO,
    JitTraceMeanField_ELBO,
)
from pyro_devguide.svi.router import CaptureWarning
from pyro_devguide.svi.training import SVI

__all__ = [
    "SVI",
    "CaptureWarning",
    "JitTraceEnum_ELBO",
    "JitTraceGraph_ELBO",
    "JitTraceMeanField_ELBO",
    "JitTrace_ELBO",
]
