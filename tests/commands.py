"""The fixture that runs commands, and the files that it starts with."""

import sys

import numpy as np
import pytest
import rioxarray  # noqa: F401
import xarray as xr

from tilewise.cli import main

CELLS = np.random.default_rng(0).integers(1, 255, (3, 40, 52)).astype("u1")
SCENE = xr.DataArray(CELLS, {"y": 900 - 30.0 * np.arange(40), "x": 30.0 * np.arange(52)}, ("band", "y", "x"))
CODE = """
import numpy as np
def bright(batch): return batch.max(axis=1)
def broken(batch): return batch[999]
def row(path): return {"stem": path.stem, "size": path.stat().st_size}
class Net: pass
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with a scene and some code, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    SCENE.rio.write_crs(32618).rio.write_nodata(0).rio.to_raster("my scène.TIF")
    (tmp_path / "my code.py").write_text(CODE)

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            code = main([str(argument) for argument in arguments]) or 0
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        assert code == status, err
        return err if status else out + err

    return run
