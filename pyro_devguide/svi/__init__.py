"""One training step, eager or captured."""

from .jit import JitTrace_ELBO, JitTraceEnum_ELBO, JitTraceGraph_ELBO, JitTraceMeanField_ELBO
from .router import CaptureWarning
from .training import SVI
from .training import BlockSVI as BlockSVI

__all__ = [
    "SVI",
    "CaptureWarning",
    "JitTraceEnum_ELBO",
    "JitTraceGraph_ELBO",
    "JitTraceMeanField_ELBO",
    "JitTrace_ELBO",
]
