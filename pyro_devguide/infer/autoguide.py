"""Every name of ``pyro.infer.autoguide``."""

import pyro.infer.autoguide

from pyro_devguide.guides import *  # noqa: F403

__all__ = list(pyro.infer.autoguide.__all__)
