"""``fit`` and its result.

`api` ties the parts together. `choice` picks a trainer, the one in `gaussian` where it can; `loop`
takes its steps until they settle; `diagnostics` checks the guide, and `result` draws from it.
"""

from pyro_devguide.errors import FitWarning
from pyro_devguide.fitting.api import fit, load_fit
from pyro_devguide.fitting.result import FitResult
