"""The surrogate ELBO, its presets and its cost accumulator.

``run`` draws the sites while ``tracker`` learns what depends on them, ``densities`` turns them
into costs, ``particle`` adds the score terms, and ``surrogate`` averages over particles.
"""

from pyro_devguide.elbo.costs import add_cost
from pyro_devguide.elbo.presets import (
    Trace_ELBO,
    TraceEnum_ELBO,
    TraceGraph_ELBO,
    TraceMeanField_ELBO,
)
from pyro_devguide.elbo.surrogate import SurrogateELBO, surrogate_loss
