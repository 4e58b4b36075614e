"""Resuming refuses a source of the same shape that lies elsewhere."""

import cftime
import numpy as np
import pytest
import rioxarray  # noqa: F401
import xarray as xr
from pyproj import CRS
from rasterio import Affine
from rasterio.control import GroundControlPoint

import tilewise as tw

pytestmark = pytest.mark.filterwarnings("ignore:A TIFF's tiles")

CELLS = np.random.default_rng(0).random((32, 32))
SCENE = xr.DataArray(CELLS, {"y": 900 - 30.0 * np.arange(32), "x": 30.0 * np.arange(32)}, ("y", "x"), "a")
SCENE = SCENE.rio.write_crs(32618).assign_coords(time=np.datetime64("2020-01-01", "s"))
BARE = SCENE.drop_vars(["x", "y"])
LAYOUT = {"chunks": 8, "shards": 8, "if_exists": "resume", "workers": 1}

JOBS = {
    "predict": lambda scene, out: tw.predict(abs, tw.windows(scene, 8), out=out, **LAYOUT),
    "tif": lambda scene, out: tw.predict(abs, tw.windows(scene, 8), out=out.with_suffix(".tif"), **LAYOUT)[0],
    "downsample": lambda scene, out: tw.downsample(scene, 1, out=out, **LAYOUT),
    "pyramid": lambda scene, out: tw.pyramid(scene, out, levels=2, **LAYOUT)[0],
    "transform": lambda scene, out: tw.transform(None, tw.windows(scene, (1, 32)), out, **LAYOUT)["data"][
        :, 0
    ],
}


def stop(traffic, job, scene, out):
    traffic.fail_after = 2
    with pytest.raises(OSError, match="No space"):
        JOBS[job](scene, out)
    traffic.fail_after = None


@pytest.mark.parametrize("job", JOBS)
def test_every_job_compares_coordinates_and_crs(tmp_path, traffic, job):
    others = {
        r"'x' was '0.0 to 930.0.* now '90000.0 to|origin was": SCENE.assign_coords(x=SCENE.x + 90_000),
        "CRS was 'EPSG:32618', and is now 'EPSG:32619'": SCENE.rio.write_crs(32619),
        "CRS was .* now None": SCENE.drop_vars("spatial_ref"),
        "'time' was '2020-01-01": SCENE.assign_coords(time=np.datetime64("2021-01-01")),
    }
    stop(traffic, job, SCENE, tmp_path / "o")
    for _ in ("unfinished", "finished"):
        for message, other in others.items():
            with pytest.raises(ValueError, match=message):
                JOBS[job](other, tmp_path / "o")
        np.testing.assert_array_equal(JOBS[job](SCENE, tmp_path / "o"), CELLS)


def with_points(x):
    return BARE.rio.write_gcps([GroundControlPoint(0, 0, x, 0, id="a")], "EPSG:32618")


def dated(calendar):
    return SCENE.assign_coords(time=cftime.datetime(2000, 1, 1, calendar=calendar))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (
            BARE.rio.write_transform(Affine.scale(2)),
            BARE.rio.write_transform(Affine.scale(3)),
            "transform was",
        ),
        (with_points(1), with_points(2), "gcps was"),
        (
            SCENE.assign_coords(lat=(("y", "x"), CELLS)),
            SCENE.assign_coords(lat=(("y", "x"), CELLS.T)),
            "'lat' was",
        ),
        (SCENE, SCENE.assign_coords(x=SCENE.x.assign_attrs(units="km")), "now '0.0 to 930.0 km"),
        (SCENE.assign_coords(band="red"), SCENE.assign_coords(band="nir"), "'band' was 'red"),
        (dated("360_day"), dated("noleap"), "360_day"),
    ],
)
def test_every_way_of_placing_cells_is_compared(tmp_path, traffic, first, second, message):
    stop(traffic, "transform", first, tmp_path / "o")
    with pytest.raises(ValueError, match=message):
        JOBS["transform"](second, tmp_path / "o")
    assert len(JOBS["transform"](first, tmp_path / "o")) == 32


def test_the_same_place_spelled_another_way_resumes(tmp_path, traffic):
    stop(traffic, "predict", SCENE, tmp_path / "o")
    same = SCENE.assign_coords(x=SCENE.x.astype("f4"), time=SCENE.time.astype("M8[ns]"))
    same = same.assign_coords(spatial_ref=xr.Variable((), 0, {"crs_wkt": CRS(32618).to_wkt("WKT2_2019")}))
    np.testing.assert_array_equal(JOBS["predict"](same, tmp_path / "o"), CELLS)


def test_as_many_other_windows_are_refused(tmp_path):
    tw.transform(None, tw.windows(SCENE, 4, at=[[5, 5]]), tmp_path / "o")
    with pytest.raises(ValueError, match="at was"):
        tw.transform(None, tw.windows(SCENE, 4, at=[[9, 9]]), tmp_path / "o", if_exists="resume")
