"""One array as every kind of source."""

import gzip

import dask.array
import h5py
import nibabel
import numpy as np
import rioxarray
import tensorstore as ts
import tifffile
import xarray as xr
import zarr


def _h5py(array, path):
    with h5py.File(path, "w") as file:
        file.create_dataset("a", data=array, chunks=(1, 7, 9))
    return h5py.File(path)["a"]


def _memmap(array, path):
    np.save(path.with_suffix(".npy"), array.astype(array.dtype.newbyteorder(">")))
    return np.load(path.with_suffix(".npy"), mmap_mode="r")


def _zarr(array, path):
    return zarr.create_array(path, data=array, chunks=(1, 7, 9), shards=(2, 14, 18))


def _tensorstore(array, path):
    _zarr(array, path)
    return ts.open({"driver": "zarr3", "kvstore": f"file://{path}"}).result()


def _labelled(array):
    coords = {"y": 900 - 30.0 * np.arange(array.shape[1]), "x": 30.0 * np.arange(array.shape[2])}
    return xr.DataArray(array, coords, ("band", "y", "x"), "a")


def _written(write, read=str):
    return lambda array, path: (write(array, path), read(path))[1]


def _geotiff(array, path):
    _labelled(array).rio.write_crs(32618).rio.to_raster(path, driver="GTiff", compress="lzw")


def _group(array, path):
    _labelled(array).to_zarr(path, consolidated=False, encoding={"a": {"chunks": (1, 7, 9)}})


def _netcdf(array, path):
    _labelled(array).to_netcdf(path)


#: Each takes a 3-D array and a path that it may write to.
SOURCES = {
    "numpy": lambda array, path: array,
    "strided": lambda array, path: np.asfortranarray(array[:, ::-1])[:, ::-1],
    "memmap": _memmap,
    "h5py": _h5py,
    "zarr": _zarr,
    "tensorstore": _tensorstore,
    "dask": lambda array, path: dask.array.from_array(array - 1, (1, 11, 6)) + 1,
    "xarray": lambda array, path: _labelled(array),
    "open_zarr": _written(_group, lambda path: xr.open_zarr(path, consolidated=False)["a"]),
    "open_dataarray": _written(_netcdf, lambda path: xr.open_dataarray(path, cache=False)),
    "open_rasterio": _written(_geotiff, lambda path: rioxarray.open_rasterio(path, cache=False)),
    "zarr path": _written(_group),
    "netcdf path": _written(_netcdf),
    "geotiff path": _written(_geotiff),
    "hdf5 path": _written(lambda array, path: _h5py(array, path).file.close()),
    "nifti path": _written(
        lambda a, path: path.write_bytes(
            gzip.compress(nibabel.Nifti1Image(a, np.eye(4), dtype=a.dtype).to_bytes())
        )
    ),
    "envi path": _written(lambda array, path: _labelled(array).rio.to_raster(path, driver="ENVI")),
    "tiff path": _written(
        lambda a, path: tifffile.imwrite(path, a, photometric="minisblack", compression="zlib")
    ),
}
