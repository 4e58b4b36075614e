"""However a source is chunked, each job decodes a chunk about once, and gives what it gives from memory."""

import re
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
import xarray as xr
import zarr
from counting import count_traffic
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewise as tw
from tilewise.runtime.budget import BudgetTooSmall
from tilewise.storage.formats.tiff.segments import Segments

CELLS = np.random.default_rng(0).random((48, 256, 320), "float32")
PLANE = CELLS.reshape(1920, 2048)


def stored(path, values, chunks):
    names = tuple("zyx"[-values.ndim :])
    zarr.create_array(path, data=values, chunks=chunks, compressors=None, dimension_names=names)
    return path


def decodes(traffic, path):
    counts = traffic.of(traffic.decoded, path)
    return sum(counts.values()) / len(counts)


def by_number(batches):
    batches = list(batches)
    index = np.concatenate([batch.index for batch in batches])
    assert sorted(index) == list(range(len(index)))
    return np.concatenate([batch.data for batch in batches])[np.argsort(index)]


def ordered(data, laid, out, **how):
    return np.concatenate([batch.data for batch in tw.windows(data, **laid).batches(4, **how)])


def shuffled(data, laid, out, **how):
    return by_number(tw.windows(data, **laid).batches(4, shuffle=True, seed=0, **how))


def predict(data, laid, out, **how):
    return np.asarray(tw.predict(np.sqrt, tw.windows(data, **laid), batch_size=4, out=out, **how))


def pyramid(data, laid, out, **how):
    return np.concatenate([np.ravel(level) for level in tw.pyramid(data, out, axes="zyx", levels=3, **how)])


def transform(data, laid, out, **how):
    return tw.transform(None, tw.windows(data, **laid), out, **how)["data"][:]


@st.composite
def cases(draw):
    chunks = tuple(draw(st.sampled_from([1, 5, n // 4, n // 2 + 1, n])) for n in CELLS.shape)
    chunks = chunks if 2000 < np.prod(chunks) < 300_000 else draw(st.permutations([1, 256, 320]))
    size = tuple(draw(st.sampled_from(sizes)) for sizes in ([8, 24, 48], [16, 50], [16, 40]))
    laid = {"size": size, "overlap": draw(st.sampled_from([0, 0, 3]))}
    return tuple(map(min, chunks, CELLS.shape)), laid, draw(st.integers(8, 24)) * 10**6


@pytest.mark.parametrize("job", [ordered, shuffled, predict, pyramid])
@settings(max_examples=settings().max_examples // 5)
@given(case=cases())
def test_any_chunks_are_decoded_about_once(job, case):
    chunks, laid, memory = case
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        source, traffic = stored(Path(folder, "in"), CELLS, chunks), count_traffic(patch)
        try:
            result = job(source, laid, Path(folder, "out"), memory=memory)
        except BudgetTooSmall as refusal:
            traffic.clear()
            result = job(
                source, laid, Path(folder, "out"), memory=int(re.search(r"works is (\d+)", str(refusal))[1])
            )
        assert decodes(traffic, source) <= (2 if job is shuffled and laid["overlap"] else 1.5)
        expected = job(CELLS, laid, None if job is predict else Path(folder, "expected"))
        assert result.dtype == expected.dtype and np.array_equal(result, expected)
        assert not list(Path(folder).glob("*scratch*"))


@pytest.mark.parametrize(
    "job", [ordered, shuffled, pytest.param(predict, marks=pytest.mark.slow), pyramid, transform]
)
def test_scratch_spares_decodes_and_changes_no_bit(job, tmp_path, traffic):
    source, laid = stored(tmp_path / "in", CELLS, (1, 256, 320)), {"size": (48, 32, 32)}
    how = {"memory": "16MB" if job is predict else "14MB"} | (
        {"chunks": (48, 32, 32)} if job is pyramid else {}
    )
    with_copy = job(source, laid, tmp_path / "a", **how)
    # A transform reads one window before it knows what to plan for.
    assert decodes(traffic, source) == (2 if job is transform else 1)
    traffic.clear()
    # Without a copy each window decodes every slice, so a transform is given only the first ten.
    first = {"where": np.arange(256)[:, None] < 32} if job is transform else {}
    direct = job(source, laid | first, tmp_path / "b", scratch=False, **how)
    np.testing.assert_array_equal(with_copy[: 10 if first else None], direct, strict=True)
    assert decodes(traffic, source) > 2


@pytest.mark.parametrize("chunks", [(256, 256), (16, 2048), (1920, 32)])
@pytest.mark.parametrize("job", [ordered, shuffled, predict])
@pytest.mark.each_value_once
def test_scattered_points_come_back_in_the_callers_order(job, chunks, tmp_path, traffic):
    at = np.random.default_rng(1).integers(0, PLANE.shape, (1500, 2))
    source = stored(tmp_path / "in", PLANE, chunks)
    found = job(source, {"size": 3, "at": at}, tmp_path / "out", memory="8MB")
    if job is predict:
        np.testing.assert_array_equal(found, job(PLANE, {"size": 3, "at": at}, None))
    else:
        padded = np.pad(PLANE, 1, "reflect")
        np.testing.assert_array_equal(found, [padded[y : y + 3, x : x + 3] for y, x in at])
    assert decodes(traffic, source) <= (2 if job is shuffled else 1.5)


def test_a_lazy_mask_is_decoded_once_too(tmp_path, traffic):
    mask = stored(tmp_path / "mask", PLANE > 0.5, (960, 2048))
    result = tw.predict(
        np.sqrt, tw.windows(PLANE, 64), mask=zarr.open_array(mask), fill=-1, out=tmp_path / "out"
    )
    np.testing.assert_array_equal(result, np.where(PLANE > 0.5, np.sqrt(PLANE), -1))
    assert decodes(traffic, mask) == 1


def test_the_plan_says_what_is_read(tmp_path, traffic):
    source, how = stored(tmp_path / "in", CELLS, (1, 256, 320)), {"chunks": (48, 32, 32), "memory": "12MB"}
    copying = tw.plan(tw.pyramid, source, tmp_path / "o", **how)
    assert copying.bytes_read == pytest.approx(2 * CELLS.nbytes, rel=0.05)
    assert re.search(rf"source read +once\s+scratch +1[56].* MB in {tmp_path}\n", repr(copying))
    direct = tw.plan(tw.pyramid, source, tmp_path / "o", scratch=False, **how)
    tw.pyramid(source, tmp_path / "o", scratch=False, **how)
    assert direct.bytes_read == pytest.approx(decodes(traffic, source) * CELLS.nbytes, rel=0.05)
    assert " times scratch none" in " ".join(repr(direct).split())


def test_a_plan_for_268_gb_of_slices(tmp_path):
    slices = zarr.create_array(tmp_path / "in", shape=(2000, 8192, 8192), dtype="u2", chunks=(1, 8192, 8192))
    plan = tw.plan(tw.pyramid, slices, tmp_path / "o", axes="zyx", method="mean")
    assert slices.nbytes <= plan.bytes_read <= 2.5 * slices.nbytes and plan.memory <= 2**30


def geotiff(path, values, **options):
    size = dict(zip(("count", "height", "width"), values.shape, strict=True))
    place = {"crs": "EPSG:32618", "transform": rasterio.Affine(30, 0, 0, 0, -30, 0)}
    with rasterio.open(path, "w", "GTiff", dtype=values.dtype, **size, **place, **options) as file:
        file.write(values)
    return path


@pytest.mark.parametrize("interleave", ["pixel", "band"])
@pytest.mark.parametrize("options", [{}, {"ENDIANNESS": "BIG"}, {"blockysize": 256}])
def test_an_uncompressed_geotiff_is_read_in_part(tmp_path, interleave, options):
    scene = tw.open(geotiff(tmp_path / "a.tif", CELLS[:3], interleave=interleave, **options))
    np.testing.assert_array_equal(scene[1:, 5:40, 7:90], CELLS[1:3, 5:40, 7:90], strict=True)
    assert scene.rio.crs == "EPSG:32618"
    assert "scratch none" in " ".join(repr(tw.plan(tw.predict, abs, tw.windows(scene, 32))).split())


@pytest.mark.parametrize("job", [ordered, shuffled, predict])
def test_a_chunk_larger_than_the_budget_is_decoded_once_with_a_warning(job, tmp_path, monkeypatch):
    values = np.tile(PLANE, (2, 1))[None]
    path = geotiff(tmp_path / "a.tif", values, compress="packbits", blockysize=values.shape[1])
    with tifffile.TiffFile(path) as file:
        assert len(file.pages.first.dataoffsets) == 1
    scene, decoded, plain = tw.open(path), [], Segments._decoded
    monkeypatch.setattr(Segments, "_decoded", lambda *given: decoded.append(1) or plain(*given))
    with pytest.warns(UserWarning, match=r"One chunk of the source, \(1, 3840, 2048\), .* budget of 20 MB"):
        found = job(scene, {"size": 128}, tmp_path / "out", memory="20MB")
    assert len(decoded) == 1
    np.testing.assert_array_equal(found, job(xr.DataArray(values, dims=scene.dims), {"size": 128}, None))


def test_many_points_are_gathered_before_a_shuffle(tmp_path, traffic):
    at = np.random.default_rng(1).integers(0, PLANE.shape, (70_000, 2))
    windows = tw.windows(stored(tmp_path / "in", PLANE, (256, 256)), 1, at=at)
    found = by_number(windows.batches(4096, shuffle=True, seed=0, memory="12MB"))
    np.testing.assert_array_equal(found.ravel(), PLANE[tuple(at.T)])
    assert decodes(traffic, tmp_path / "in") == 1


def test_a_plan_counts_the_index_of_gathered_points(tmp_path):
    source = stored(tmp_path / "in", np.tile(PLANE, (2, 2)), (256, 256))
    at = np.random.default_rng(1).integers(0, PLANE.shape, (1_000_000, 2)) * 2

    def arguments():
        return lambda batch: batch[:, 1, 1], tw.windows(source, 3, at=at)

    how = {"batch_size": 4096, "memory": "80MB"}
    plan = tw.plan(tw.predict, *arguments(), out=tmp_path / "out", **how)
    tw.predict(*arguments(), out=tmp_path / "compiled", **how)
    tracemalloc.start()
    try:
        found = tw.predict(*arguments(), out=tmp_path / "out", **how)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= plan.memory <= 80e6
    np.testing.assert_array_equal(found, PLANE[tuple((at % PLANE.shape).T)])


def test_a_state_goes_on_in_the_order_that_it_was_saved_in(tmp_path):
    """Without scratch, these windows are shuffled as the first release shuffled them."""
    windows = tw.windows(stored(tmp_path / "in", CELLS, (1, 256, 320)), (48, 32, 32))
    plain, copied = (windows.batches(4, shuffle=True, seed=0, memory="8MB", scratch=s) for s in (False, None))
    for saved in (iter(plain), iter(copied)):
        next(saved)
        (resumed := iter(copied)).load_state_dict(state := saved.state_dict())
        assert next(resumed).index.tolist() == next(saved).index.tolist()
    with pytest.raises(ValueError, match="saved with order="):
        iter(plain).load_state_dict(state)
