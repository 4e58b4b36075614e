"""The arrays and stores that the suites run on."""

import numpy as np
import tensorstore as ts
import xarray as xr
import zarr

from benchmarks.harness import DATA


def raster(*shape, seed=0):
    values = np.random.default_rng(seed).random(shape, "float32")
    coords = {dim: np.arange(n) * 30.0 for dim, n in zip("yx", shape, strict=True)}
    return xr.DataArray(values, coords, ("y", "x"), "a")


def terrain(rows, columns):
    """Smooth values with noise in their last bits, which zstd shrinks about as it does a real scene."""
    down, across = (np.sin(np.arange(n, dtype="float32") / 200) for n in (rows, columns))
    values = np.round(1000 * (down[:, None] + across) + 20 * raster(rows, columns).values)
    return xr.DataArray(values, dims=("y", "x"))


def flyem(name, side=512):
    """FlyEM's "bodies", "supervoxels" or "image", repeated to fill a cube; or "noise"."""
    if name == "noise":
        return np.random.default_rng(0).integers(0, 2**32, (side,) * 3, "uint32")
    path = DATA / "em" / ("flyem_image.npz" if name == "image" else "flyem_labels.npz")
    if not path.is_file():
        raise SystemExit(f"This suite needs {path}. Set TILEWISE_DATA, or leave it out of SUITES.")
    volume = np.load(path)[name]
    return np.pad(volume, [(0, side - n) for n in volume.shape], "wrap")


def bulk(path):
    return ts.open({"driver": "zarr3", "kvstore": f"file://{path}"}).result()


def stored(path, values, chunk, shard=None, shape=None):
    """`values` in a zstd Zarr array, repeated along the first axis to fill `shape`."""
    zarr.create_array(
        path,
        shape=shape or values.shape,
        dtype=values.dtype,
        chunks=(chunk,) * values.ndim,
        shards=shard and (shard,) * values.ndim,
        compressors=zarr.codecs.ZstdCodec(),
        dimension_names=tuple("zyx"[-values.ndim :]),
    )
    store = bulk(path)
    for start in range(0, store.shape[0], len(values)):
        store[start : start + len(values)] = np.asarray(values)
    return path


def write_like(path, like, values):
    """tensorstore's write of an array, or its copy of a store, in the layout and codecs of the store `like`."""
    zarr.from_array(path, data=zarr.open_array(like), write_data=False)
    bulk(path).write(values, can_reference_source_data_indefinitely=True).result()
