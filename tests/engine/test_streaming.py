"""`predict` with `out`: the shared keywords, the plan and the budget."""

import sys
import threading

import numpy as np
import pytest
import rasterio
import rioxarray  # noqa: F401
import tensorstore as ts
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scripts import run_script

import tilewise as tw

CELLS = np.random.default_rng(0).random((150, 170), "float32")
SCENE = xr.DataArray(CELLS, {"y": 900 - 30.0 * np.arange(150), "x": 30.0 * np.arange(170)}, ("y", "x"))
SCENE = SCENE.rio.write_crs(32618)


# At the least budget that works, that is to be expected.
pytestmark = pytest.mark.filterwarnings("ignore:Each chunk of the source will be decoded")


def centred(batch):
    """Each window gives other values for a cell, so the order of sums would show."""
    return batch - batch.max(axis=(1, 2), keepdims=True) * batch[:, :1, :1]


def least_memory(*args, **kwargs):
    with pytest.raises(ValueError, match="least that works") as refusal:
        tw.plan(*args, **kwargs, memory=1)
    return int(str(refusal.value).split("works is ")[1].split()[0])


@given(st.data())
def test_any_layout_and_budget_gives_the_same_bits(tmp_path_factory, data):
    pair = st.tuples(st.integers(9, 50), st.integers(9, 50))
    where = data.draw(st.sampled_from([None, CELLS > 0.998]))
    edge = data.draw(st.sampled_from(["shift", "drop", "pad"]))
    grid = {"size": data.draw(pair), "overlap": data.draw(st.integers(0, 8)), "edge": edge, "where": where}
    model, how = data.draw(
        st.sampled_from(
            [
                (centred, {}),
                (centred, {"blend": "nearest", "mask": CELLS > 0.2}),
                (lambda b: np.stack([centred(b), 1 - b], 1), {"finish": "argmax"}),
                (lambda b: b.repeat(2, 1).repeat(2, 2), {"scale": 2}),
                (lambda b: {"dense": centred(b), "top": b.max((1, 2))}, {}),
                (lambda b: b.max((1, 2)), {"expand": True, "blend": "mean"}),
            ]
        )
    )
    expected = tw.predict(model, tw.windows(SCENE.drop_vars("spatial_ref"), **grid), **how)
    chunks = data.draw(pair)
    how |= {"out": tmp_path_factory.mktemp("s") / "o", "chunks": chunks, "shards": (chunks[0], 2 * chunks[1])}
    w = tw.windows(SCENE.drop_vars("spatial_ref").chunk(40), **grid)
    memory = least_memory(tw.predict, model, w, **how) + data.draw(st.sampled_from([0, 10**5, 10**8]))
    xr.testing.assert_equal(tw.predict(model, w, memory=memory, **how), expected)


@pytest.mark.parametrize("job", [tw.predict, tw.downsample, tw.pyramid, tw.transform])
def test_the_least_budget_works_with_default_shards(tmp_path, job):
    scene = zarr.create_array(tmp_path / "in", shape=(9000, 9000), dtype="f4", chunks=(2048, 2048))
    w = tw.windows(scene, 512)
    args = {tw.predict: (abs, w), tw.downsample: (scene, 2), tw.pyramid: (scene,), tw.transform: (None, w)}[
        job
    ]
    least = least_memory(job, *args, out=tmp_path / "o")
    assert tw.plan(job, *args, out=tmp_path / "o", memory=least).memory <= least
    # The first release left a transform's reading out of its budget, so a budget that only lacks that still runs.
    objection = pytest.warns(UserWarning) if job is tw.transform else pytest.raises(ValueError)
    with objection as objected:
        tw.plan(job, *args, out=tmp_path / "o", memory=least - 1)
    assert f"works is {least} " in str(objected[0].message if job is tw.transform else objected.value)


def test_the_least_budget_of_a_transform_is_refused_if_reading_is_not_the_cause(tmp_path):
    job = tw.transform, lambda i: {"x": CELLS}, range(9)
    least = least_memory(*job, out=tmp_path / "o")
    with pytest.raises(ValueError, match=f"works is {least} "):
        tw.plan(*job, out=tmp_path / "o", memory=least - 1)


MEASURED = """
import sys, numpy as np, tilewise as tw
def resident(key):
    return next(int(s.split()[1]) * 1024 for s in open("/proc/self/status") if s.startswith(key))
def call(scene):
    w = tw.windows(scene, 512)
    return {
        "predict": (tw.predict, abs, w), "downsample": (tw.downsample, scene, 2), "pyramid": (tw.pyramid, scene),
        "transform": (tw.transform, None, w), "sums": (tw.transform, lambda x: {"sum": x.values.sum()}, w),
    }[sys.argv[1]]
scene, memory = tw.open("in"), sys.argv[2]
job, *args = call(scene[:512, :600].load())
job(*args, out="warm")
job, *args = call(scene)
if memory == "least":
    try:
        tw.plan(job, *args, out="o", memory=1)
    except ValueError as refusal:
        memory = str(refusal).split("works is ")[1].split()[0]
planned = tw.plan(job, *args, out="o", memory=int(memory)).memory
open("/proc/self/clear_refs", "w").write("5")
idle = resident("VmRSS")
job(*args, out="o", memory=int(memory))
print(resident("VmHWM") - idle, planned, memory)
"""


#: What glibc keeps for the job's threads, on top of what is in use. A plan does not cover it.
KEPT_BY_ALLOCATOR = 20 * 10**6


def repeated(path, shape, chunks):
    """A store of one chunk's cells again and again, which is quick to make and to compress. Returns all its cells."""
    chunk = np.resize(CELLS[0, :16].round(1), chunks)
    zarr.create_array(path, shape=shape, dtype="f4", chunks=chunks)[: chunks[0], : chunks[1]] = chunk[
        : shape[0]
    ]
    counts = [-(-n // side) for n, side in zip(shape, chunks, strict=True)]
    for row, column in list(np.ndindex(*counts))[1:]:
        (path / f"c/{row}").mkdir(exist_ok=True)
        (path / f"c/{row}/{column}").hardlink_to(path / "c/0/0")
    return np.tile(chunk, counts)[: shape[0], : shape[1]]


def measured(folder, job, memory, shape, chunks):
    """The cells of a scene, and the peak, the plan's bound and the budget of a job on it in a new process."""
    cells = repeated(folder / "in", shape, chunks)
    return cells, *map(int, run_script(MEASURED, job, memory, cwd=folder).split())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("job", ["predict", "downsample", "pyramid", "transform"])
def test_a_job_runs_within_its_least_budget(tmp_path, job):
    cells, peak, planned, least = measured(tmp_path, job, "least", (1024, 3072), (1024, 2048))
    assert peak - KEPT_BY_ALLOCATOR <= planned <= least
    if job == "transform":
        np.testing.assert_array_equal(tw.Table(tmp_path / "o")[-1]["data"], cells[-512:, -512:])
    else:
        expected = cells.reshape(512, 2, -1, 2).mean((1, 3)) if job == "downsample" else cells
        np.testing.assert_allclose(tw.open(tmp_path / "o"), expected, rtol=1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("job", "memory"), [("sums", 20), ("transform", 60), ("downsample", 60), ("pyramid", 60)]
)
def test_a_source_larger_than_the_budget_stays_within_the_plan(tmp_path, job, memory):
    _, peak, planned, budget = measured(tmp_path, job, f"{memory}000000", (8192, 4096), (512, 512))
    assert peak - KEPT_BY_ALLOCATOR <= planned <= budget


def test_a_transform_decodes_each_chunk_once_within_its_budget(tmp_path, traffic):
    w = tw.windows(zarr.create_array(tmp_path / "in", data=np.tile(CELLS, (16, 12)), chunks=(256, 256)), 64)
    tw.transform(None, w, tmp_path / "o", memory="20MB", schema={"data": tw.Field("f4", (64, 64))}, workers=1)
    assert list(traffic.of(traffic.decoded, tmp_path / "in").values()) == [1] * 80


@pytest.mark.parametrize(
    "layout", [{"chunks": 10**6}, {"chunks": 16, "shards": 16 * 10**6}, {"chunks": (7, 10**9)}]
)
@pytest.mark.parametrize("out", ["o", "o.tif", "o.nc"])
@pytest.mark.filterwarnings("ignore:A TIFF's tiles are multiples of 16")
def test_chunks_far_longer_than_the_result(tmp_path, out, layout):
    predicted = tw.predict(abs, tw.windows(SCENE, 32), blend="nearest", out=tmp_path / f"p{out}", **layout)
    np.testing.assert_array_equal(predicted.squeeze(), CELLS)
    np.testing.assert_array_equal(
        tw.downsample(SCENE, 1, out=tmp_path / f"d{out}", **layout).squeeze(), CELLS
    )
    if out == "o":
        np.testing.assert_array_equal(tw.pyramid(SCENE, tmp_path / out, levels=2, **layout)[0], CELLS)
        np.testing.assert_array_equal(zarr.open_array(tmp_path / "po/prediction")[:], CELLS)


def test_a_chunk_larger_than_the_machine_is_refused(tmp_path):
    huge = zarr.create_array(tmp_path / "in", shape=(10**6, 10**6), dtype="f4", chunks=(512, 512))
    with pytest.raises(MemoryError, match="Use smaller chunks"):
        tw.downsample(huge, 1, out=tmp_path / "o", chunks=10**6)
    assert not (tmp_path / "o").exists()


def test_each_chunk_is_decoded_once_and_each_shard_written_once(tmp_path, traffic):
    big = np.tile(CELLS, (8, 8))
    w = tw.windows(zarr.create_array(tmp_path / "in", data=big, chunks=(256, 256)), 64, overlap=16)
    seen, threads = [], set()

    def model(batch):
        seen.append(len(batch))
        threads.add(threading.get_ident())
        return batch

    result = tw.predict(model, w, out=tmp_path / "o", chunks=64, shards=256, workers=4)
    assert list(traffic.decoded.values()) == [1] * 30 == list(traffic.written.values())
    assert sum(seen) == len(w) and len(threads) == 1
    np.testing.assert_allclose(result, big, rtol=1e-6)


def test_the_plan_counts_windows_computed_again(tmp_path):
    w, seen = tw.windows(np.tile(CELLS, (4, 30)), 32, overlap=8), []

    def model(batch):
        seen.append(len(batch))
        return batch

    how = {"out": tmp_path / "o", "chunks": 64, "shards": 128}
    how["memory"] = least_memory(tw.predict, model, w, **how) + 2 * 10**6
    seen.clear()
    plan = tw.plan(tw.predict, model, w, **how)
    assert len(seen) == 1 and not list(tmp_path.iterdir())
    assert plan.tasks > 1 and plan.memory <= how["memory"] and plan.bytes_written == 600 * 5100 * 4
    seen.clear()
    tw.predict(model, w, **how)
    # The first batch's outputs are kept, so its own windows are not computed again.
    assert 0 <= int(repr(plan).split(", and ")[1].split()[0].replace(",", "")) - (sum(seen) - len(w)) <= 32


def test_a_large_scene_is_hardly_computed_twice(tmp_path):
    scene = zarr.create_array(tmp_path / "in", shape=(32768, 32768), dtype="f4", chunks=(512, 512))
    plan = tw.plan(tw.predict, lambda b: b, tw.windows(scene, 256, overlap=64), out=tmp_path / "o")
    assert float(repr(plan).split("(")[1].split("%")[0]) <= 10 and plan.memory <= 2**30


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("compression", ["zstd", "gzip", "blosc", None])
def test_others_read_it(tmp_path, zarr_format, compression):
    how = {"out": tmp_path / "o", "zarr_format": zarr_format, "compression": compression, "chunks": 64}
    tw.predict(lambda b: (b > 0.5).astype("u1"), tw.windows(SCENE, 32, overlap=4), **how)
    mask, opened = (CELLS > 0.5).astype("u1"), xr.open_zarr(tmp_path / "o", decode_coords="all")["prediction"]
    np.testing.assert_array_equal(opened.values, mask, strict=True)
    xr.testing.assert_equal(opened.coords, SCENE.coords)
    assert (opened.rio.crs, opened.rio.transform()) == (SCENE.rio.crs, SCENE.rio.transform())
    spec = {"driver": "zarr3" if zarr_format == 3 else "zarr", "kvstore": f"file://{tmp_path}/o/prediction"}
    np.testing.assert_array_equal(ts.open(spec).result().read().result(), mask)


def test_geotiff_is_tiled_and_compressed(tmp_path):
    tw.predict(
        lambda b: np.stack([b, -b], -1), tw.windows(SCENE, 32), blend="nearest", out=tmp_path / "o.TIFF"
    )
    with rasterio.open(tmp_path / "o.TIFF") as file:
        assert file.profile["tiled"] and file.compression.name == "deflate"
        np.testing.assert_array_equal(file.read(), [CELLS, -CELLS])
    assert [path.name for path in tmp_path.iterdir()] == ["o.TIFF"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("out", ["o.zarr", "o.tif", "o.nc"])
def test_resident_memory_stays_within_the_plan(tmp_path, out):
    repeated(tmp_path / "in", (5120, 8192), (512, 512))
    code = f"""if True:
        import tilewise as tw
        def resident(key):
            return next(int(s.split()[1]) * 1024 for s in open("/proc/self/status") if s.startswith(key))
        scene, how = tw.open("in"), {{"batch_size": 8, "memory": "80MB"}}
        tw.predict(lambda b: b, tw.windows(scene[:512, :512], 256, overlap=64), out="small{out}", **how)
        job = tw.predict, lambda b: b, tw.windows(scene, 256, overlap=64)
        planned = tw.plan(*job, out="{out}", **how).memory
        open("/proc/self/clear_refs", "w").write("5")
        idle = resident("VmRSS")
        job[0](*job[1:], out="{out}", **how)
        print(planned, resident("VmHWM") - idle)
    """
    planned, peak = map(int, run_script(code, cwd=tmp_path).split())
    assert peak - KEPT_BY_ALLOCATOR <= planned <= 80e6


def test_progress_is_silent_unless_asked_for(capsys):
    tw.predict(centred, tw.windows(CELLS, 32))
    assert capsys.readouterr() == ("", "")
    tw.predict(centred, tw.windows(CELLS, 32), progress=True)
    assert "30/30" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"chunks": 10, "shards": 25}, r"such as \(30, 30\)"),
        ({"zarr_format": 2, "shards": 64}, "v2 has no shards"),
        ({"compression": "lzma"}, "'zstd'"),
        ({"if_exists": "overwrite"}, "'replace'"),
        ({"memory": "a lot"}, "512MB"),
        ({"worker": 2}, "Did you mean 'workers'"),
        ({"executor": "spark"}, "processes"),
        ({"name": "../x"}, "cannot name"),
    ],
)
def test_refusals(tmp_path, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tw.predict(centred, tw.windows(SCENE, 32), out=tmp_path / "o", **keywords)
    assert not list(tmp_path.iterdir())
