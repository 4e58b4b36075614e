"""Feed big N-d arrays to ML code, and store what comes back.

The names in `__init__.pyi` and the modules `tilewise.torch` and `tilewise.xbatcher` are public.
Every other module is internal.
"""

import lazy_loader as _lazy_loader

__version__ = "0.1.0"

# Names load on first use, so that `tilewise --help` does not wait for Numba and xarray.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
