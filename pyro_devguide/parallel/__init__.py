"""Divides the rows of one plate among the processes of a ``torch.distributed`` job.

Every rank holds the same arguments and parameters. Rank ``r`` runs the model and guide on ``n_r``
of a step's ``n`` rows, as if those were a minibatch, and its loss is weighted by ``n_r / n``. The
weights add up to one, so in the sum each row counts once, as does all that is outside the plate.

``team`` is the processes, ``share`` one rank's rows, and ``trial`` the check that a model can be
run on them alone. ``draws`` keeps the noise that ranks share apart from their own. ``sharding``
ties these together for the step in ``svi.replica``.
"""

from pyro_devguide.parallel.sharding import Sharding
from pyro_devguide.parallel.share import rows_taken
from pyro_devguide.parallel.team import ALONE, RankLostError, Team
from pyro_devguide.parallel.trial import UnshardableError
