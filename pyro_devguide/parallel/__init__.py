"""Divides the rows of one plate among the processes of a ``torch.distributed`` job.

Every rank holds the same arguments and parameters. Rank ``r`` runs the model and guide on ``n_r``
of a step's ``n`` rows, as if those were a minibatch, and its loss is weighted by ``n_r / n``. The
weights add up to one, so in the sum each row counts once, and so does all that is outside the plate.

``team`` is the processes, ``share`` one rank's rows, and ``trial`` the proof that a model can be
run on them alone. ``draws`` keeps the noise that ranks share apart from their own. ``sharding``
ties these together for the step in ``svi.replica``.
"""

from .share import rows_taken
from .sharding import Sharding
from .team import ALONE, RankLostError, Team

__all__ = ["ALONE", "RankLostError", "Sharding", "Team", "rows_taken"]
