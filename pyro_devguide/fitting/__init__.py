"""``fit`` and its result.

``api`` ties the parts together. ``data`` and ``minibatch`` feed the steps; ``start`` finds where
a ``trainer`` begins; ``run`` takes steps until ``schedule`` is content with what ``monitor`` sees;
``diagnostics`` checks the guide, and ``result`` draws from it through ``sampler``.
"""

from pyro_devguide.errors import FitWarning
from pyro_devguide.fitting.api import fit, load_fit
from pyro_devguide.fitting.result import FitResult
