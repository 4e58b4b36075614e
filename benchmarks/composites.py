"""The median in memory is of 24 × 1024² `uint16`, a third masked. Its peers get `float32` with NaN, made beforehand,
with time on whichever axis is quicker for them. The catalogue has 24 dates of four bands of 2048² and a scene
classification of half that, in deflated tiles of 512². Both sides mask clouds, take the median and write a COG.
odc-stac runs on dask's threads with numbagg's median, at the best of chunks of 512, 1,024 and 2,048, and from
the server of 8 and 32 threads; GDAL is set not to list folders. The server is a process of its own, on the same cores.
"""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import bottleneck
import fastnanquantile
import numbagg
import numpy as np
import odc.stac
import pystac
import rasterio
import xarray as xr

import tilewise as tw
from benchmarks.data import stored, terrain
from benchmarks.harness import peak_above_idle, race, race_writing, timed
from tests.catalogues import collection, item
from tests.scenes import placed, saved
from tilewise.runtime.machine import cpu_count
from tilewise.runtime.warning import ignoring

BANDS = ["B02", "B03", "B04", "B08"]
JOB = """
cube = tw.stac(path, [*{bands}, "scl"])
clear = tw.apply(lambda scl: np.isin(scl, (4, 5, 6)), cube.sel(band="scl"))
median = tw.composite(cube.sel(band={bands}), "median", where=clear)
""".format(bands=BANDS)  # noqa: UP032
#: A server in the standard library's threads, with connections kept open, which waits 30 ms and counts its requests.
SERVER = """
import http.server, os, sys, time
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, count, disable_nagle_algorithm = "HTTP/1.1", [], True
    def log_message(self, *_): pass
    def do_GET(self):
        path, span = sys.argv[1] + self.path, self.headers.get("Range")
        found = os.path.isfile(path)
        if found: self.count.append(time.sleep(0.03))
        size = os.path.getsize(path) if found else 0
        first, last = map(int, span[6:].split("-")) if span and found else (0, size - 1)
        last = min(last, size - 1)
        self.send_response((206 if span else 200) if found else 404)
        self.send_header("Content-Range", f"bytes {first}-{last}/{size}")
        self.send_header("Content-Length", last + 1 - first)
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("Count", len(self.count))
        self.end_headers()
        if found and self.command == "GET":
            with open(path, "rb") as file: self.connection.sendfile(file, first, last + 1 - first)
    do_HEAD = do_GET
http.server.ThreadingHTTPServer.request_queue_size = 512
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""


@contextmanager
def slow_server(folder):
    with subprocess.Popen([sys.executable, "-c", SERVER, str(folder)], stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def in_memory(report):
    rng = np.random.default_rng(0)
    cells = np.where(rng.random((24, 1024, 1024)) < 1 / 3, 0, rng.integers(1, 9000, (24, 1024, 1024))).astype(
        "u2"
    )
    cube, floats = (
        xr.DataArray(cells, dims=("time", "y", "x"), attrs={"nodata": 0}),
        np.where(cells, cells, np.nan).astype("f4"),
    )
    peers = {
        "fastnanquantile": lambda a, axis: fastnanquantile.nanquantile(a, 0.5, axis=axis),
        "numbagg": lambda a, axis: numbagg.nanmedian(a, axis=axis),
        "bottleneck": lambda a, axis: bottleneck.nanmedian(a, axis=axis),
    }
    np.testing.assert_array_equal(tw.composite(cube), bottleneck.nanmedian(floats, axis=0))
    layouts = [(floats, 0), (np.ascontiguousarray(floats.transpose(1, 2, 0)), 2)]
    times = {
        name: min(race(*(lambda a=a, fn=fn: fn(*a) for a in layouts), rounds=3)) for name, fn in peers.items()
    }
    fastest = min(times, key=times.get)
    report.faster(
        "median of 24 dates, in memory", fastest, *race(lambda: tw.composite(cube).values), times[fastest], 12
    )


def catalogue(folder):
    """Also one of ten times the dates, which name the same files."""
    ground, rng, items = terrain(2048, 2048).values + 3000, np.random.default_rng(0), []
    for day in range(24):
        bands = {
            name: np.roll(ground, 97 * (4 * day + i), (0, 1)).astype("u2") for i, name in enumerate(BANDS)
        }
        bands["scl"] = rng.choice(np.array([4, 5, 8], "u1"), (32, 32)).repeat(32, 0).repeat(32, 1)
        items.append(item(folder, f"s{day}", f"2023-06-{day + 1:02}T15:00:00", bands, tile=512))
    path, many = collection(folder, items), []
    for year in range(10):
        many += json.loads(json.dumps(items).replace("2023-06", f"{2010 + year}-06"))
    (folder / "many.json").write_text(json.dumps({"type": "FeatureCollection", "features": many}))
    return items, path


def median_of(path):
    exec(JOB, names := {"tw": tw, "np": np, "path": path})
    return names["median"]


def ours(path, out, **how):
    return tw.save(median_of(path), out.with_suffix(".tif"), overviews="mean", **how)


def theirs(items, base, out, side, threads):
    objects = [pystac.Item.from_dict(each, f"{base}/item.json") for each in items]
    with ignoring():
        cube = odc.stac.load(
            objects, [*BANDS, "scl"], groupby="solar_day", chunks={"time": -1, "x": side, "y": side}
        )
        bands = cube[BANDS].to_dataarray("band")
        clear = bands.astype("f4").where(cube.scl.isin([4, 5, 6]) & (bands > 0))
        reduce = {
            "input_core_dims": [["time"]],
            "kwargs": {"axis": -1},
            "dask": "parallelized",
            "output_dtypes": ["f4"],
        }
        median = xr.apply_ufunc(numbagg.nanmedian, clear, **reduce).compute(
            scheduler="threads", num_workers=threads
        )
        how = {"compress": "deflate", "level": 1, "num_threads": "all_cpus", "overview_resampling": "average"}
        median.rio.to_raster(out.with_suffix(".tif"), driver="COG", **how)


def from_a_catalogue(report, folder):
    (items, path), case = catalogue(folder), "catalogue to masked median to COG"
    odc.stac.configure_rio(cloud_defaults=True)
    theirs(items, folder, folder / "theirs", 1024, cpu_count())
    np.testing.assert_array_equal(ours(path, folder / "ours"), tw.open(folder / "theirs.tif"))

    def decode(file):
        with rasterio.open(file) as raster:
            raster.read()

    def decode_all(_):
        with ThreadPoolExecutor(cpu_count()) as pool:
            list(pool.map(decode, folder.glob("s*/*.tif")))

    mine, floor = race_writing(lambda out: ours(path, out), decode_all, rounds=3)
    peers = [
        lambda out, side=side: theirs(items, folder, out, side, cpu_count()) for side in (512, 1024, 2048)
    ]
    report.faster(case, "odc-stac", mine, min(race_writing(*peers, rounds=1)), 3)
    report.within(case, "decoding every file once", mine, floor, 1.5)

    with slow_server(folder) as url:
        (remote,) = race_writing(lambda out: ours(f"{url}/items.json", out), rounds=3)
        peers = [
            lambda out, own=own: theirs(items, url, out, *own) for own in ((2048, 8), (2048, 32), (1024, 32))
        ]
        report.faster(f"{case}, 30 ms a request", "odc-stac", remote, min(race_writing(*peers, rounds=1)), 4)

    few, many = (
        timed(lambda p=p: ours(p, folder / p.stem, memory="512MB"))[0] for p in (path, folder / "many.json")
    )
    report.within("the same with 240 dates", "24 dates", many, few, 12)
    work = f"{JOB}\ntw.save(median, out, overviews='mean', memory='512MB')"
    setup = f"import numpy as np, tilewise as tw\npath, out = {str(path)!r}, '{folder}/warm.tif'\n{work}"
    peak = peak_above_idle(setup, f"path, out = '{folder}/many.json', '{folder}/peak.tif'\n{work}")
    report.figure("the same with 240 dates", "a budget of 512 MB", peak / 512e6, "×", at_most=1.25)


def lazy_maths(report, folder):
    cells = (terrain(8192, 8192).values + 3000).astype("u2")
    bands = tw.save(placed(np.stack([cells, cells[::-1]])), folder / "bands.zarr")
    ndvi = tw.apply(lambda b: np.subtract(b[1], b[0], dtype="f4") / (b[1] + b[0]), bands)
    times = race_writing(lambda out: tw.save(ndvi, out), lambda out: tw.save(bands, out))
    report.within("NDVI of 8192², store to store", "copying its bands", *times, 1.3)

    def batches(data):
        return lambda: sum(1 for _ in tw.windows(data, 256).batches(32))

    zarr = tw.open(stored(folder / "one.zarr", cells, 512))
    tiff = tw.open(saved(placed(cells), folder / "one.tif", tiled=True, compress="deflate", predictor=2))
    for name, data in {"Zarr": zarr, "GeoTIFF": tiff}.items():
        changed = {
            "sliced": data.isel(y=slice(100, None), x=slice(37, None)),
            "transposed": data.transpose(..., "x", "y"),
        }
        for how, other in changed.items():
            report.within(
                f"batches of a {how} {name}",
                "the untouched one",
                *race(batches(other), batches(data), rounds=5),
                1.5,
            )


def run(report):
    report.uses("odc-stac", "dask", "fastnanquantile", "numbagg", "bottleneck")
    in_memory(report)
    with tempfile.TemporaryDirectory() as folder:
        from_a_catalogue(report, Path(folder))
        lazy_maths(report, Path(folder))
