import json

import numpy as np
import pandas as pd
import xarray as xr
from PIL import Image
from scenes import noise

import tilewise as tw

CODE = """
from skimage.measure import label, regionprops
import numpy as np
def ids(batch): return np.stack([label(one[0] > 235) for one in batch])
def boxes(batch): return [{"boxes": [np.array(p.bbox)[[1, 0, 3, 2]] for p in regionprops(one)]} for one in ids(batch)]
"""


def test_from_a_model_to_tables(cli, tmp_path):
    (tmp_path / "m.py").write_text(CODE)
    laid = ["--size", 20, "--overlap", 0.4]
    cli("predict", "my scène.TIF", "ids.tif", "--model", "m.py:ids", "--blend", "instances", *laid)
    cli("label", "ids.tif", "again.zarr", "--connectivity", 2)
    np.testing.assert_array_equal(tw.open("again.zarr"), tw.open("ids.tif"))
    assert "objects" in cli("objects", "ids.tif", "a.csv", "--intensity", "my scène.TIF")
    cli("detect", "my scène.TIF", "b.csv", "--model", "m.py:boxes", *laid)
    table = pd.read_csv("a.csv")
    assert table["min_1"].min() > 235 and sorted(table["x_stop"]) == sorted(pd.read_csv("b.csv")["x1"])


def test_attached_labels_are_listed_and_drawn(cli):
    image = xr.DataArray(noise((5, 30, 30), "u1"), dims=("z", "y", "x"))
    ids = xr.zeros_like(image)
    ids[4, 10:20, 10:20] = 7
    tw.pyramid(image, "a.zarr", method="mean", voxel_size=(2, 1, 1), units="um")
    assert "  labels" not in cli("info", "a.zarr")
    tw.pyramid(ids, "a.zarr", label="cells")
    facts = json.loads(cli("info", "a.zarr", "--json"))
    assert facts["labels"] == ["cells"] and facts["units"]["z"] == "micrometer"
    for plane, count in {"z=4": 100, "4": 100, "z=0": 0}.items():
        cli("preview", "a.zarr", "a.png", "--labels", "cells", "--plane", plane)
        assert (np.ptp(np.asarray(Image.open("a.png"))[..., :3], axis=2) > 0).sum() == count
    assert "within {'z': 5}" in cli("preview", "a.zarr", "a.png", "--plane", "z=5", status=1)
