"""Bringing models in from other libraries, and taking them out again.

Each library loads when a function that needs it is first called.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
