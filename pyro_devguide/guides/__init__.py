"""Every name of ``pyro.infer.autoguide``, right on any device and dtype."""

import sys

from pyro.infer.autoguide import (
    init_to_feasible,
    init_to_generated,
    init_to_mean,
    init_to_median,
    init_to_sample,
    init_to_uniform,
    init_to_value,
    mean_field_entropy,
)

from pyro_devguide.guides.base import AutoGuide
from pyro_devguide.guides.continuous import AutoContinuous
from pyro_devguide.guides.discrete import AutoDiscreteParallel
from pyro_devguide.guides.flows import AutoIAFNormal, AutoNormalizingFlow
from pyro_devguide.guides.gaussian import AutoGaussian
from pyro_devguide.guides.interleaved import AutoMessenger
from pyro_devguide.guides.laplace import AutoLaplaceApproximation
from pyro_devguide.guides.lists import AutoCallable, AutoGuideList
from pyro_devguide.guides.machinery import names, store, unplaced
from pyro_devguide.guides.mean_field import AutoDelta, AutoNormal
from pyro_devguide.guides.messengers import (
    AutoHierarchicalNormalMessenger,
    AutoNormalMessenger,
    AutoRegressiveMessenger,
)
from pyro_devguide.guides.normals import (
    AutoDiagonalNormal,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
)
from pyro_devguide.guides.predictive import Predictive
from pyro_devguide.guides.structured import AutoStructured
from pyro_devguide.model import initial, layout, supports

# Guides that release 0.1 pickled look for these modules here.
for _module in (initial, layout, names, store, supports, unplaced):
    sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module
