import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs

import tilewise as tw

CELLS = np.random.default_rng(0).integers(1, 999, (21, 30)).astype("u2")
LAYOUTS = {
    "v2 blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc(), "order": "F"},
    "v2 gzip": {"zarr_format": 2, "compressors": numcodecs.GZip()},
    "v3 raw": {"compressors": None, "serializer": codecs.BytesCodec(endian="big")},
    "v3 blosc": {"compressors": codecs.BloscCodec(), "filters": codecs.TransposeCodec(order=(1, 0))},
    "v3 shards": {"shards": (16, 16)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_box_within_one_chunk(tmp_path, layout):
    cells = CELLS.copy()
    cells[8:16, :8] = 0  # This chunk is not stored.
    zarr.create_array(tmp_path / "a", data=cells, chunks=(8, 8), fill_value=0, **LAYOUTS[layout])
    opened = tw.open(tmp_path / "a")
    for box in (np.s_[1:5, 2:8], np.s_[9:12, 1:4], np.s_[16:, 24:], np.s_[8:16, 8:16]):
        np.testing.assert_array_equal(opened[box].values, cells[box], strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kept", [0, 20])
def test_a_truncated_chunk_is_named(tmp_path, layout, kept):
    zarr.create_array(tmp_path / "a", data=CELLS, chunks=(8, 8), **LAYOUTS[layout])
    path = tmp_path / "a" / ("0.0" if "v2" in layout else "c/0/0")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(OSError, match="0 cannot be decoded"):
        tw.open(tmp_path / "a")[:4, :4].load()
