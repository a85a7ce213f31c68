"""Decides what becomes of our own bugs: a slower path for users, an error in tests."""

import logging
import os

from pyro_devguide.errors import first_line


def excuse(error: Exception) -> str:
    """Describe an unexpected exception, so that the caller can fall back and say why.

    With ``PYRO_DEVGUIDE_STRICT=1`` in the environment, raise it instead.
    """
    if os.environ.get("PYRO_DEVGUIDE_STRICT") == "1":
        raise error
    logging.getLogger("pyro_devguide").debug("falling back", exc_info=error)
    return f"{type(error).__name__}: {first_line(error)}"
