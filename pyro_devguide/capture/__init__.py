"""Records, guards, batches and compiles a tensor function. Knows nothing of Pyro.

torch's private interfaces are used only here, and only by modules that are imported on first
use, so a torch that has moved them costs speed and nothing else.

`record` writes a tape in the terms of `ir`, `batch` turns it into torch code, and `backends` run
that faster. `function` joins the three; `guards` say when its result has gone stale.
"""

from pyro_devguide.capture.ir.tape import Uncapturable
