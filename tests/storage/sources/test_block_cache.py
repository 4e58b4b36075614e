import tracemalloc

import dask.array
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tilewise as tw
from tilewise.storage.sources.arrays import ArraySource
from tilewise.storage.sources.cache import BlockCache, Blocks

ARRAYS = [np.arange(60, dtype=dtype) + number for number, dtype in enumerate(["u1", "f4", "i8"])]


@given(st.integers(0, 400), st.lists(st.tuples(st.integers(0, 2), st.sets(st.integers(0, 5))), max_size=30))
def test_it_is_one_list_of_the_most_recently_used_blocks(memory, requests):
    cache, kept = BlockCache(memory), []
    blocks = [Blocks(ArraySource(array), (10,)) for array in ARRAYS]
    for source, numbers in requests:
        wanted = [(source, number) for number in sorted(numbers)]
        found, cost = cache.request(blocks[source], sorted(numbers))
        assert cost == sum(key not in kept for key in wanted) * blocks[source].nbytes
        for block, (_, number) in zip(found, wanted, strict=True):
            np.testing.assert_array_equal(block.array, ARRAYS[source][10 * number :][:10], strict=True)
        hits, misses = ([key for key in wanted if (key in kept) == hit] for hit in (True, False))
        kept = [key for key in kept if key not in wanted] + hits + misses
        while len(kept) > len(wanted) and sum(blocks[s].nbytes for s, _ in kept) > memory:
            kept.pop(0)


def test_many_members_share_one_budget(tmp_path, traffic):
    cells = np.random.default_rng(0).random((4096, 256), "float32")
    members = {n: zarr.create_array(tmp_path / n, data=cells, chunks=(256, 256)) for n in "abcdefgh"}
    w = tw.windows(members, 64, overlap=16)
    assert sum(map(len, w.batches(4, memory="12MB"))) == len(w)
    assert list(traffic.decoded.values()) == [1] * 8 * 16
    w = tw.windows({name: dask.array.from_array(cells, 256) + 1 for name in members}, 64)
    tracemalloc.start()
    assert sum(map(len, w.batches(4, memory="12MB"))) == len(w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.25 * 12e6


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("memory", "reads"), [("128MB", 17), ("20MB", 67)])
def test_time_steps_are_read_together_where_there_is_room(tmp_path, monkeypatch, shuffle, memory, reads):
    cells = np.random.default_rng(0).random((67, 180, 360), "float32")
    steps = {"air": {"chunksizes": (1, 180, 360)}}
    xr.Dataset({"air": (("time", "lat", "lon"), cells)}).to_netcdf(tmp_path / "a.nc", encoding=steps)
    data, seen, read = tw.open(tmp_path / "a.nc"), [], Blocks.read

    def counted(blocks, numbers):
        arrays = read(blocks, numbers)
        seen.extend(map(len, arrays))
        return arrays

    def batches(source):
        windows = tw.windows(source, {"lat": 20, "lon": 20})
        return windows.batches(4, shuffle=shuffle, seed=0, memory=memory)

    monkeypatch.setattr(Blocks, "read", counted)
    for found, expected in zip(batches(data), batches(data.copy(data=cells)), strict=True):
        np.testing.assert_array_equal(found.index, expected.index)
        for window, number in zip(found.data, found.index, strict=True):
            lat, lon = 20 * np.array(divmod(number, 18))
            np.testing.assert_array_equal(window, cells[:, lat : lat + 20, lon : lon + 20])
    assert (len(seen), sum(seen)) == (reads, 67)
