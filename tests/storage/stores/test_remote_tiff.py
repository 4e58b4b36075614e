"""TIFF by range requests, from S3 and HTTP."""

import pickle
import traceback

import geopandas
import numpy as np
import pytest
import rasterio
import servers
import shapely
import tifffile
import xarray as xr
from commands import cli  # noqa: F401
from rasters import CELLS, UTM, write, writing
from werkzeug.wrappers import Response

import tilewise as tw
from tilewise.storage.stores.location import Location

SCENE = np.random.default_rng(0).integers(1, 255, (3, 700, 900)).astype("u1")
TILED = {"tiled": True, "blockxsize": 128, "blockysize": 128}


@pytest.fixture
def web(tmp_path):
    with servers.Server(servers.files(tmp_path)) as server:
        yield server


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"compress": "lzw", "predictor": 2},
        TILED | {"compress": "zstd", "interleave": "band", "bigtiff": "yes"},
    ],
)
def test_a_geotiff_is_what_it_is_on_disk(web, tmp_path, layout):
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True),
        writing(tmp_path / "a é.tif", SCENE, **UTM, **layout) as file,
    ):
        file.write_mask(SCENE[0] > 50)
        file.scales, file.descriptions = (1, 2, 3), ("a", "b", "c")
        file.build_overviews([2])
    for level in (0, 1):
        remote = pickle.loads(pickle.dumps(tw.open(f"{web.url}/a%20%C3%A9.tif", level=level)))
        xr.testing.assert_identical(remote, tw.open(tmp_path / "a é.tif", level=level))


def test_only_the_wanted_tiles_are_asked_for_and_many_at_once(web, tmp_path):
    write(tmp_path / "a.tif", SCENE, compress="deflate", **TILED, **UTM)
    scene = tw.open(f"{web.url}/a.tif")
    web.reset()
    np.testing.assert_array_equal(scene[:, 130:250, 130:250], SCENE[:, 130:250, 130:250])
    assert len(web.requests) <= 2  # The tile, and the header for its decoder.
    web.delay = 0.05
    (batch,) = tw.windows(scene, 100).batches(63)
    np.testing.assert_array_equal(batch.data[10], SCENE[:, 100:200, 100:200])
    assert web.busiest >= 2  # Neighbouring tiles are asked for together, up to a MiB.


def test_tiles_that_a_sparse_file_leaves_out_are_nodata(web, tmp_path):
    cells = np.where(np.arange(900) < 200, SCENE, 7).astype("u1")
    write(tmp_path / "a.tif", cells, nodata=7, sparse_ok=True, **TILED, **UTM)
    np.testing.assert_array_equal(tw.open(f"{web.url}/a.tif"), cells)


def test_a_plain_stack_and_a_world_file(web, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", CELLS, photometric="minisblack", compression="zlib")
    np.testing.assert_array_equal(tw.open(f"{web.url}/a.tif"), CELLS)
    tifffile.imwrite(tmp_path / "b.tif", CELLS[0])
    (tmp_path / "b.tfw").write_text("30\n0\n0\n-30\n500015\n3999985\n")
    assert tw.open(f"{web.url}/b.tif").rio.transform() == UTM["transform"]


@pytest.mark.parametrize("executor", ["threads", pytest.param("processes", marks=pytest.mark.slow)])
def test_a_geotiff_on_s3(tmp_path, executor):
    path = write(tmp_path / "a.tif", SCENE, compress="deflate", **TILED, **UTM)
    with servers.s3_server() as s3:
        Location.of("s3://bucket/scenes", s3.options).put("a b.tif", path.read_bytes())
        half = tw.downsample(
            "s3://bucket/scenes/a b.tif", 2, method="max", storage_options=s3.options, executor=executor
        )
    xr.testing.assert_identical(half, tw.downsample(path, 2, method="max"))


def test_the_query_of_a_signed_url_is_sent_and_never_shown(web, tmp_path, caplog, capfd):
    def signed_only(environ, start):
        allowed = environ["QUERY_STRING"] == "sig=SECRET%2B4&v=1" and environ["REQUEST_METHOD"] == "GET"
        return (web.app if allowed else Response(status=403))(environ, start)

    write(tmp_path / "a.tif", SCENE, compress="deflate", **TILED, **UTM)
    url, web.fault = f"{web.url}/a.tif?sig=SECRET%2B4&v=1", lambda method, path: signed_only
    scene = tw.open(url)
    shown = [repr(scene), repr(scene.encoding), repr(tw.plan(tw.save, url, tmp_path / "o"))]
    np.testing.assert_array_equal(tw.save(url, tmp_path / "o", compression=None), SCENE)
    shown += [repr(path.read_bytes()) for path in (tmp_path / "o").rglob("*.json")]
    web.fault = lambda method, path: Response(status=403)
    for attempt in (scene.load, lambda: tw.open(url)):
        with pytest.raises(PermissionError, match=r"127\.0\.0\.1") as refusal:
            attempt()
        shown += traceback.format_exception(refusal.value)
    assert "SECRET" not in "".join([*shown, caplog.text, *capfd.readouterr()])


def test_what_cannot_be_read_from_a_server(web, tmp_path):
    xr.Dataset({"a": ("x", [1.0])}).to_netcdf(tmp_path / "a.nc", format="NETCDF3_CLASSIC")
    with pytest.raises(OSError, match="read only from disk"):
        tw.open(f"{web.url}/a.nc")
    with pytest.raises(FileNotFoundError, match="no Zarr store or file"):
        tw.open(f"{web.url}/none.tif")
    content = write(tmp_path / "a.tif", SCENE, **TILED, **UTM).read_bytes()
    (tmp_path / "a.tif").write_bytes(content[: len(content) // 2])
    with pytest.raises(OSError, match=r"a\.tif"):
        tw.open(f"{web.url}/a.tif").load()


def test_windows_views_and_masks_take_storage_options(tmp_path, cli):  # noqa: F811
    with servers.s3_server() as s3:
        Location.of("s3://bucket/in", s3.options).put("a.tif", write(tmp_path / "a.tif", **UTM).read_bytes())
        url, how = "s3://bucket/in/a.tif", {"storage_options": s3.options}
        shapes = geopandas.GeoSeries([shapely.box(0, 0, 1e7, 1e7)], crs=UTM["crs"])
        np.testing.assert_array_equal(tw.windows([url, url], (40, 56), **how)[1], CELLS)
        np.testing.assert_array_equal(tw.stack([url], "time", like=url, **how)[0], CELLS)
        np.testing.assert_array_equal(tw.mosaic([url], like=url, **how), CELLS)
        np.testing.assert_array_equal(tw.resample(url, like=url, method="nearest", **how), CELLS)
        assert tw.rasterize(shapes, url, **how).all() and tw.stats(url, **how)["max"] == CELLS.max()
        flags = [f"--storage-option={key}={value}" for key, value in s3.options.items()]
        laid = ["--size", 8, "--where", url, "--mask", url, "--stack", "time", "--dims", "time,band,y,x"]
        cli("predict", url, "out.zarr", "--model", "numpy:copy", *laid, *flags)
        np.testing.assert_array_equal(tw.open("out.zarr")[0], CELLS)
