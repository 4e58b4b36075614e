"""A source that has gone never reads as its fill value."""

import dask.array
import numpy as np
import pytest
import servers
import xarray as xr
import zarr
from sources import SOURCES

import tilewise as tw
from tilewise.storage.stores.location import Location

CELLS = 1 + np.random.default_rng(0).random((2, 40, 40), "float32")

OPENERS = {
    "tw.open": lambda path: tw.open(path),
    "sliced": lambda path: tw.open(path)[:, 1:],
    "zarr": lambda path: zarr.open_array(path / "a"),
    "fsspec": lambda path: zarr.open_array(f"local://{path}/a"),
    "dask": lambda path: dask.array.from_zarr(path / "a") + 1,
    "xarray on dask": lambda path: xr.open_zarr(path, consolidated=False)["a"],
    "xarray": lambda path: xr.open_zarr(path, consolidated=False, chunks=None)["a"],
}


@pytest.mark.parametrize("kind", [*OPENERS, "tensorstore", "v2"])
def test_a_renamed_store(tmp_path, kind):
    if kind in OPENERS:
        SOURCES["zarr path"](CELLS, tmp_path / "in")
        source = OPENERS[kind](tmp_path / "in")
    elif kind == "v2":
        source = zarr.create_array(tmp_path / "in", data=CELLS, chunks=(1, 8, 8), zarr_format=2)
    else:
        source = SOURCES[kind](CELLS, tmp_path / "in")
    assert tw.downsample(source, (2, 2)).min() >= 1
    w = tw.windows(source, (8, 8))
    (tmp_path / "in").rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match=r"/in.* is gone"):
        tw.predict(abs, w, out=tmp_path / "o")
    with pytest.raises(FileNotFoundError, match="is gone"):
        tw.downsample(source, (2, 2))


def test_missing_chunks_of_a_store_that_is_there_are_its_fill_value(tmp_path):
    zarr.create_array(tmp_path / "in", shape=(8, 8), dtype="f4", chunks=(4, 4), fill_value=7)
    assert (tw.open(tmp_path / "in") == 7).all()


@pytest.mark.parametrize("fill", [0, np.nan])
def test_a_store_deleted_from_s3(tmp_path, fill):
    zarr.create_array(tmp_path / "in", data=CELLS, chunks=(1, 16, 16), fill_value=fill)
    with servers.s3_server() as s3:
        here, there = Location.of(tmp_path / "in"), Location.of("s3://bucket/in", s3.options)
        for key in here.keys():  # noqa: SIM118
            there.put(key, here.get(key))
        opened = tw.open("s3://bucket/in", storage_options=s3.options)
        s3.reset()
        np.testing.assert_array_equal(opened, CELLS)
        assert not [path for _, path in s3.requests if path.endswith("zarr.json")]
        there.delete("zarr.json")
        there.delete("c/1/1/1")
        with pytest.raises(FileNotFoundError, match="s3://bucket/in is gone"):
            opened[1, 5:17, 5:17].load()
