"""What the store's host and the drivers' hosts are asked to do."""

import os
import random
import re
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import geopandas
import numpy as np
import pandas as pd
import scipy.ndimage
import servers
import shapely
import xarray as xr
from scenes import placed

import tilewise as tw
from tilewise.storage.stores.location import Location

HERE = SimpleNamespace(stack=ExitStack())
SMALL = {"chunks": 128, "shards": 128}


def start_store(address):
    HERE.s3 = HERE.stack.enter_context(servers.s3_server(address))
    return HERE.s3.options


def stop_store():
    HERE.stack.close()


def fail_requests(share):
    dice = random.Random(0)
    HERE.s3.fault = lambda *_: servers.s3_error(503, "SlowDown") if dice.random() < share else None


def shards_written(out):
    return [
        path
        for method, path in list(HERE.s3.requests)
        if method == "PUT" and out in path and re.search(r"/c/\d+/", path)
    ]


def connect(scheduler, options):
    from distributed import Client

    HERE.client, HERE.options = Client(scheduler, set_as_default=False, timeout=60), options


def wait_for_workers(addresses):
    for _ in range(600):
        if sorted(address.split("/")[2].split(":")[0] for address in HERE.client.nthreads()) == sorted(
            addresses
        ):
            return
        time.sleep(0.1)
    raise TimeoutError(f"The cluster has {HERE.client.nthreads()}.")


def make_inputs():
    """Ground that is smooth enough to have objects which cross the shards."""
    how = {"storage_options": HERE.options}
    for number in range(4):
        ground = scipy.ndimage.gaussian_filter(np.random.default_rng(number).normal(size=(600, 700)), 5) * 20
        tw.save(placed(ground.astype("f4")), f"s3://bucket/in/{number}.tif", **how)
    tw.save(placed((ground > 0.5).astype("u1")), "s3://bucket/mask.zarr", **SMALL, **how)
    tw.label("s3://bucket/mask.zarr", out="s3://bucket/ids.zarr", **SMALL, **how)
    corners = np.random.default_rng(0).uniform(*np.reshape(placed(ground).rio.bounds(), (2, 2)), (50, 2))
    parcels = geopandas.GeoDataFrame(geometry=shapely.buffer(shapely.points(corners), 500), crs=32618)
    parcels.to_file("parcels.gpkg")
    Location.of("s3://bucket", HERE.options).put("parcels.gpkg", Path("parcels.gpkg").read_bytes())


def _windows(source="s3://bucket/in/0.tif"):
    return tw.windows(source, 128, overlap=32, storage_options=HERE.options)


def _onnx_file():
    """It lies in the driver's private folder."""
    from onnx import TensorProto, helper, save

    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 1, "y", "x"])] for name in "ab"]
    graph = helper.make_graph([helper.make_node("Relu", ["a"], ["b"])], "net", *ends)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), "net.onnx")
    return "net.onnx"


def _slowly(batch):
    time.sleep(0.4 * bool(os.environ.get("IS_WORKER")))
    return np.tanh(batch)


def _instances(batch):
    return np.stack([scipy.ndimage.label(window[0] > 0.5)[0] for window in batch])


def _sample(number):
    return {"image": np.full((8, 8), number, "u2"), "name": f"n{number}"}


def _cube():
    return tw.stack("s3://bucket/in/*.tif", "time", storage_options=HERE.options)


JOBS = {
    "dense.zarr": lambda **how: tw.predict(_slowly, _windows(), batch_size=1, **SMALL, **how),
    "cog.tif": lambda **how: tw.predict(_onnx_file(), _windows(), overviews="mean", **SMALL, **how),
    "like.nc": lambda **how: tw.predict(np.tanh, _windows(), like=_cube()[0, 0, ::2, ::2], **how),
    "instances.zarr": lambda **how: tw.predict(_instances, _windows(), blend="instances", **SMALL, **how),
    "{name}.tif": lambda **how: tw.predict(_slowly, _windows("s3://bucket/in/*.tif"), batch_size=4, **how),
    "features.parquet": lambda **how: tw.predict(lambda b: b.mean((2, 3)), _windows(), batch_size=2, **how),
    "pyramid.ome.zarr": lambda out, **how: tw.pyramid(
        "s3://bucket/ids.zarr", out, method="mode", **SMALL, **how
    ),
    "label.zarr": lambda **how: tw.label("s3://bucket/mask.zarr", **SMALL, **how),
    "objects.csv": lambda **how: tw.objects("s3://bucket/ids.zarr", **how),
    "polygons.gpkg": lambda **how: tw.polygons("s3://bucket/ids.zarr", **how),
    "zonal.parquet": lambda **how: tw.zonal(_cube(), "s3://bucket/parcels.gpkg", ["mean", "median"], **how),
    "composite.tif": lambda out, **how: tw.save(tw.composite(_cube(), "median"), out, **SMALL, **how),
    "table.zarr": lambda out, **how: tw.transform(_sample, range(300), out, **how),
}


def run(job, folder, keywords=()):
    """On the cluster, or for the folder "threads" on this host. Returns the result's values."""
    how = {"out": f"s3://bucket/{folder}/{job}", "storage_options": HERE.options, **dict(keywords)}
    return _values(JOBS[job](executor="threads" if folder == "threads" else HERE.client, **how))


def _values(result):
    if isinstance(result, xr.DataArray):
        return [
            result.values.tobytes(),
            str(result.dtype),
            [c.values.tobytes() for c in result.coords.values()],
        ]
    if isinstance(result, pd.DataFrame):
        return result.to_csv()
    if isinstance(result, tw.Table):
        return [repr(result[row]) for row in range(len(result))]
    return list(map(_values, result))


def hidden_keys(folder):
    keys = Location.of(f"s3://bucket/{folder}", HERE.options).keys()
    return [key for key in keys if ".tilewise-" in key and not key.endswith("-record")]


def with_a_private_path(role):
    paths = {"source": "s3://bucket/in/0.tif", "out": "s3://bucket/refused/a.zarr"} | {role: "own.zarr"}
    if role == "source":
        tw.save(np.ones((9, 9)), "own.zarr", if_exists="replace")
    how = {"if_exists": "replace", "executor": HERE.client, "storage_options": HERE.options}
    tw.downsample(paths["source"], 2, method="mean", out=paths["out"], **how)
