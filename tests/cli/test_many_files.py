import json

import numpy as np
from commands import CELLS, SCENE
from scenes import saved

import tilewise as tw


def test_every_command_takes_a_stack(cli, tmp_path):
    for i, band in enumerate(SCENE.rio.write_crs(32618)):
        saved(band, tmp_path / "bands" / f"B{i}.tif")
    assert "--stack DIM" in cli("convert", "bands", "o.tif", status=1)
    many = ["--stack", "band"]
    cli("convert", "bands/*.tif", "o.tif", *many)
    cli("downsample", "bands", "d.zarr", "--factor", 1, "--method", "max", *many)
    cli("pyramid", "bands", "p.zarr", "--method", "max", *many)
    for out in ("o.tif", "d.zarr", "p.zarr"):
        np.testing.assert_array_equal(tw.open(out), CELLS)
    cli("predict", "bands", "m.zarr", "--model", "my code.py:bright", "--size", 16, *many)
    np.testing.assert_array_equal(tw.open("m.zarr"), CELLS.max(axis=0))
    assert json.loads(cli("info", "bands", "--json", *many))["shape"] == [3, 40, 52]
    assert "Wrote" in cli("preview", "bands", "o.png", *many)


def test_mosaic_and_convert_to_another_grid(cli, tmp_path):
    scene = tw.open("my scène.TIF")
    for i, part in enumerate([scene[..., :30], scene[..., 25:]]):
        saved(part, tmp_path / "parts" / f"{i}.tif")
    cli("mosaic", "parts/*.tif", "whole.tif", "--overlap", "max")
    np.testing.assert_array_equal(tw.open("whole.tif"), CELLS)
    assert "--method nearest" in cli("convert", "whole.tif", "a.tif", "--spacing", 60, status=1)
    cli("convert", "whole.tif", "a.tif", "--spacing", 60, "--method", "mean")
    np.testing.assert_array_equal(tw.open("a.tif"), tw.downsample(scene, 2, method="mean"))
    cli("convert", "a.tif", "b.tif", "--like", "whole.tif", "--method", "nearest")
    assert tw.open("b.tif").rio.transform() == scene.rio.transform()
    cli("convert", "a.tif", "c.tif", "--crs", 4326, "--method", "nearest")
    assert tw.open("c.tif").rio.crs.to_epsg() == 4326


def test_stats(cli):
    found = json.loads(
        cli("stats", "*.TIF", "my scène.TIF", "--by", "band", "--percentiles", "2,98", "--json")
    )
    np.testing.assert_allclose(found["percentiles"], np.percentile(np.tile(CELLS, 2), [2, 98], axis=(1, 2)).T)
    assert f"{CELLS.mean():.3f}"[:-1] in cli("stats", "my scène.TIF", "--counts", "--percentiles", "50")
    assert "std" in cli("stats", "my scène.TIF", "--counts", "--by", "band")
