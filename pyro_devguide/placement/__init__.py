"""Where a site's tensors belong.

A prior that holds tensors places its own site. One that holds only Python numbers follows the
*ambient* place: ``evidence`` looks for it, ``choice`` settles it and ``ambient`` applies it.
"""

from pyro_devguide.placement.wrappers import placed, placed_pair
