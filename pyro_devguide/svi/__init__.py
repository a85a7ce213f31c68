"""One training step, eager or captured."""

from pyro_devguide.errors import CaptureWarning
from pyro_devguide.svi.block import BlockSVI
from pyro_devguide.svi.jit import (
    JitTrace_ELBO,
    JitTraceEnum_ELBO,
    JitTraceGraph_ELBO,
    JitTraceMeanField_ELBO,
)
from pyro_devguide.svi.training import SVI
