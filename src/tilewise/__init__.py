"""Feed big N-d arrays to ML code, and store what comes back.

The names in `__all__` and the modules `tilewise.torch` and `tilewise.xbatcher` are public.
Every other module is internal.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Names load on first use, so that `tilewise --help` does not wait for Numba and xarray.
_MODULES = {
    "Batch": "jobs.batches.batch",
    "Field": "jobs.table.schema",
    "Stitcher": "jobs.predict.stitcher",
    "Table": "jobs.table.api",
    "Windows": "jobs.windows.api",
    "downsample": "jobs.downsample.api",
    "from_tfds": "adapters.tfds",
    "open": "storage.opening",
    "plan": "engine.plans",
    "predict": "jobs.predict.api",
    "pyramid": "jobs.pyramid.api",
    "rebatch": "jobs.rebatch",
    "split": "jobs.split.api",
    "transform": "jobs.transform.api",
    "windows": "jobs.windows.api",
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
    from tilewise.engine.plans import plan
    from tilewise.jobs.batches.batch import Batch
    from tilewise.jobs.downsample.api import downsample
    from tilewise.jobs.predict.api import predict
    from tilewise.jobs.predict.stitcher import Stitcher
    from tilewise.jobs.pyramid.api import pyramid
    from tilewise.jobs.rebatch import rebatch
    from tilewise.jobs.split.api import split
    from tilewise.jobs.table.api import Table
    from tilewise.jobs.table.schema import Field
    from tilewise.jobs.transform.api import transform
    from tilewise.jobs.windows.api import Windows, windows
    from tilewise.storage.opening import open
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'tilewise' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"tilewise.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
