"""netCDF-C is not thread-safe. A crash would end the interpreter, so the threads run in another."""

from scripts import run_script

SCRIPT = """
import pickle
from concurrent.futures import ThreadPoolExecutor
import numpy as np, xarray as xr, tilewise as tw

cells = np.random.default_rng(0).random((96, 96))
scene = xr.DataArray(cells, {"y": np.arange(96.0), "x": np.arange(96.0)}, ("y", "x"), "a")
for i in range(6):
    (scene + i).to_netcdf(f"{i}.nc", encoding={"a": {"zlib": True, "chunksizes": (8, 8)}})
theirs = xr.open_dataarray("1.nc", cache=False)
xr.set_options(file_cache_maxsize=3)  # So that files are closed and opened again behind the readers.

def write(i):
    out = tw.predict(np.negative, tw.windows(f"{i % 6}.nc", 32), out=f"out{i}.nc", chunks=8, shards=32)
    assert (out.values == -(cells + i % 6)).all()

def read_ours(i):
    opened = pickle.loads(pickle.dumps(tw.open(f"{i % 6}.nc")))
    for batch in tw.windows(opened, 32).batches(1):
        assert tw.open("0.nc").shape == (96, 96)
    assert (batch.data == cells[-32:, -32:] + i % 6).all()

def read_theirs(i):
    for _ in range(20):
        assert (tw.windows(theirs, 96).batches(1)[0].data == cells + 1).all()

with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda i: (write, write, read_ours, read_theirs)[i % 4](i), range(32)))
table = tw.transform(lambda i: {"x": tw.open(f"{i % 6}.nc")[0, 0].item()}, range(120), "t", workers=2)
assert (table["x"][:] == cells[0, 0] + np.arange(120) % 6).all()
"""


def test_opening_reading_and_writing_from_several_threads(tmp_path):
    run_script(SCRIPT, cwd=tmp_path)
