"""``fit`` and its result.

`api` takes the arguments, and `procedure` ties the parts together. `choice` picks a trainer, the
one in `gaussian` where it can; `loop` takes its steps until they settle; `checks` judges the guide,
`refine` goes on with chains if need be, and `result` draws from either. `precision` watches
rounding throughout. `validation` scores a result on rows that it has not seen.
"""

from pyro_devguide.errors import FitWarning
from pyro_devguide.fitting.api import fit, load_fit
from pyro_devguide.fitting.comparison import compare
from pyro_devguide.fitting.result import FitResult
