"""The versions that a bug report needs."""

import platform
import sys
from importlib.metadata import distributions
from typing import Any, TextIO

import tilewise

_PACKAGES = ("numpy", "numba", "pandas", "xarray", "zarr", "tensorstore", "dask", "torch", "keras")


def show_versions(file: TextIO | None = None) -> None:
    """Print the versions of tilewise, Python and the packages that batches pass through.

    Args:
        file: Where to print; standard output by default.
    """
    installed = {name: next((d.version for d in distributions(name=name)), None) for name in _PACKAGES}
    system = {"python": platform.python_version(), "executable": sys.executable}
    system["machine"] = platform.platform()
    version = {"version": f"0.4 API, provided by tilewise {tilewise.__version__}"}
    sections: dict[str, Any] = {"xbatcher": version, "System": system, "Dependency": installed}
    for title, facts in sections.items():
        lines = [f"  {key}: {fact}" for key, fact in facts.items()]
        print(f"{title} information:", *lines, sep="\n", file=file)
