"""HyperDn: image denoisers, and three ways to choose their parameters: an oracle, a predictor, and tuning.

An image is an array in any units: H×W, H×W×C, or a stack with a `channel_axis`. Each name is imported at its first
use, because torch and numba take seconds to load. `__init__.pyi` lists the names.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
