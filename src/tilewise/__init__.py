"""Feed big N-d arrays to ML code, and store what comes back.

The names in `__all__` and the modules `tilewise.torch` and `tilewise.xbatcher` are public.
Every other module is internal.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Names load on first use, so that `tilewise --help` does not wait for Numba and xarray.
_MODULES = {
    "Batch": "jobs.batch",
    "Field": "jobs.schema",
    "Stitcher": "jobs.stitcher",
    "Table": "jobs.table",
    "Windows": "jobs.windows",
    "downsample": "jobs.downsample",
    "from_tfds": "adapters.tfds",
    "open": "storage.opening",
    "plan": "jobs.engine",
    "predict": "jobs.predict",
    "pyramid": "jobs.pyramid",
    "rebatch": "jobs.rebatch",
    "split": "jobs.split",
    "transform": "jobs.transform",
    "windows": "jobs.windows",
}

__all__ = [
    "Batch",
    "Field",
    "Stitcher",
    "Table",
    "Windows",
    "downsample",
    "from_tfds",
    "open",
    "plan",
    "predict",
    "pyramid",
    "rebatch",
    "split",
    "transform",
    "windows",
]

if TYPE_CHECKING:
    from tilewise.adapters.tfds import from_tfds
    from tilewise.jobs.batch import Batch
    from tilewise.jobs.downsample import downsample
    from tilewise.jobs.engine import plan
    from tilewise.jobs.predict import predict
    from tilewise.jobs.pyramid import pyramid
    from tilewise.jobs.rebatch import rebatch
    from tilewise.jobs.schema import Field
    from tilewise.jobs.split import split
    from tilewise.jobs.stitcher import Stitcher
    from tilewise.jobs.table import Table
    from tilewise.jobs.transform import transform
    from tilewise.jobs.windows import Windows, windows
    from tilewise.storage.opening import open
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'tilewise' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"tilewise.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
