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


def test_an_archive_in_one_command(cli, tmp_path):
    scene = tw.open("my scène.TIF").load()
    scene[:, :, :20] = 0
    for i in range(3):
        saved(scene[:, 5 * i :], tmp_path / "scenes" / f"s{i}.tif")
    (tmp_path / "net.py").write_text("def net(batch): return batch.astype('f4')")
    command = ["--model", "net.py:net", "--size", 16, "--overlap", 0.25, "--flips", "y,x", "--mask", "valid"]
    command += [
        "--finish",
        "argmax",
        "--overviews",
        "mode",
        "--attr",
        "version=2",
        "--coord",
        "channel=a,b,c",
    ]
    assert "3 scenes" in cli("predict", "scenes/*.tif", "maps/{name}.tif", *command, "--blend", "max")
    found = tw.open("maps/s1.tif")
    np.testing.assert_array_equal(found[0], np.where(scene[0] == 0, 255, scene.values.argmax(axis=0))[5:])
    assert (found.rio.nodata, found.version, json.loads(found.names)["2"]) == (255, 2, "c")
    assert "{name}" in cli("predict", "scenes", "one.tif", *command, status=1)
    cli(
        "predict",
        "scenes/s0.tif",
        "w.zarr",
        "--model",
        "net.py:net",
        "--size",
        10,
        "--where",
        "scenes/s0.tif",
    )
    assert tw.open("w.zarr").isnull().sum() == 3 * 40 * 20
