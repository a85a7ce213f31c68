"""The runner's one name in the library. Its dependencies are imported only when it is called."""

import os
from pathlib import Path

from pyro_devguide.fitting import FitResult


def load_run(folder: str | os.PathLike[str]) -> FitResult:
    """Open the fit in a run folder. This imports the run's model and reads its data again.

    Args:
        folder: The output folder of a finished ``pyro-devguide run``.

    Returns:
        The result, whose model takes the config's arguments by name.

    Raises:
        ValueError: If the run is absent or unfinished, or its model file or data have changed.

    Examples:
        >>> from pyro_devguide.runner.cli import main
        >>> _ = main(["init"]), main(["run", "config.yaml", "output=out"])  # doctest: +ELLIPSIS
        Wrote ...
        >>> dg.load_run("out").reliable
        True
    """
    from pyro_devguide.runner.messages import RunError
    from pyro_devguide.runner.reopening import reopen

    try:
        return reopen(Path(folder))[1]
    except RunError as error:
        raise ValueError(str(error)) from error
