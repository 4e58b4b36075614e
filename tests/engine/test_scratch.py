"""The life of a copy in scratch: where it goes, who shares it, and when it is removed."""

import gc
import pickle
import shutil
import signal
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scripts import run_script

import tilewise as tw
from tilewise.cli import main
from tilewise.geometry.boxes import Tiling, whole
from tilewise.storage.outputs.scratch import Scratch
from tilewise.storage.sources.raw import RawArray
from tilewise.storage.stores.location import Location
from tilewise.torch import IterableDataset

CELLS = np.random.default_rng(0).random((48, 256, 320), "float32")
TALL = {"chunks": (48, 32, 32), "memory": "12MB", "axes": "zyx", "levels": 2}


@pytest.fixture
def slices(tmp_path):
    return zarr.create_array(tmp_path / "in", data=CELLS, chunks=(1, 256, 320), compressors=None)


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def stop(traffic, *given, **how):
    traffic.fail_after = 2
    with pytest.raises(OSError, match="No space"):
        tw.pyramid(*given, **how)
    traffic.clear()


def copies(folder):
    return list(folder.rglob("*tilewise-scratch*"))


@given(st.data())
def test_a_raw_array_reads_what_was_written(data):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple))
    shard, piece = (tuple(data.draw(st.integers(1, n)) for n in shape) for _ in range(2))
    dtype = np.dtype(data.draw(st.sampled_from(["?", "f2", "c16", "M8[s]", "U3"])))
    values = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    box = tuple(
        slice(start := data.draw(st.integers(0, n - 1)), data.draw(st.integers(start + 1, n))) for n in shape
    )
    with tempfile.TemporaryDirectory() as folder:
        array = RawArray(Location.of(folder), shape, dtype, shard, tuple(map(min, piece, shard)), piece)
        assert not array.stored(whole(shape)).any()
        for part in Tiling(whole(shape), shard):
            array.write(part, values[part])
        assert array.stored(whole(shape)).all()
        assert array.nbytes == sum(file.stat().st_size for file in array.location.path.iterdir())
        np.testing.assert_array_equal(array.read(box), values[box], strict=True)


@pytest.mark.parametrize("named", [False, True])
def test_a_resume_uses_the_copy_and_then_removes_it(slices, tmp_path, traffic, named):
    how = TALL | ({"scratch": tmp_path / "fast disk"} if named else {})
    stop(traffic, slices, tmp_path / "o", **how)
    (folder,) = (path for path in copies(tmp_path) if path.is_dir())
    assert folder.parent == how.get("scratch", tmp_path)
    shards = sorted(folder.glob("*/*"))
    shards[0].write_bytes(shards[0].read_bytes()[:99])
    np.testing.assert_array_equal(tw.pyramid(slices, tmp_path / "o", if_exists="resume", **how)[0], CELLS)
    assert 0 < len(traffic.of(traffic.decoded, tmp_path / "in")) < 48 / 2
    assert not copies(tmp_path)


def test_a_resume_that_needs_no_copy_removes_the_old_one(slices, tmp_path, traffic):
    stop(traffic, slices, tmp_path / "o", **TALL)
    np.testing.assert_array_equal(
        tw.pyramid(slices, tmp_path / "o", if_exists="resume", **TALL | {"memory": None})[0], CELLS
    )
    assert not copies(tmp_path)


def test_a_new_job_does_not_take_an_old_copy(slices, tmp_path, traffic):
    stop(traffic, slices, tmp_path / "o", **TALL)
    slices[:] = CELLS + 1
    shutil.rmtree(tmp_path / "o")
    np.testing.assert_array_equal(
        tw.pyramid(slices, tmp_path / "o", if_exists="resume", **TALL)[0], CELLS + 1
    )


def test_a_kill_during_the_copy(slices, tmp_path, traffic):
    script = f"""
import itertools, os, signal, tilewise as tw
from tilewise.storage.sources.raw import RawArray
write, count = RawArray.write, itertools.count()
RawArray.write = lambda *given: write(*given) if next(count) < 2 else os.kill(os.getpid(), signal.SIGKILL)
tw.pyramid({str(tmp_path / "in")!r}, {str(tmp_path / "o")!r}, workers=1, **{TALL})
"""
    run_script(script, status=-signal.SIGKILL)
    resumed = tw.pyramid(tmp_path / "in", tmp_path / "o", if_exists="resume", workers=1, **TALL)
    np.testing.assert_array_equal(resumed[0], CELLS)
    assert 0 < len(traffic.of(traffic.decoded, tmp_path / "in")) < 48
    assert not copies(tmp_path)


def test_too_little_room_is_refused_before_any_work(slices, tmp_path, traffic, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    message = r"needs 1[56].* MB of scratch in .*small.* but 1 MB are free. Name a larger folder in scratch="
    with pytest.raises(OSError, match=message):
        tw.pyramid(slices, tmp_path / "o", scratch=tmp_path / "small", **TALL)
    with pytest.raises(OSError, match="of scratch in"):
        tw.windows(slices, (48, 32, 32)).batches(4, memory="8MB")
    assert not traffic.decoded and [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize("out", [None, "o"])
def test_a_model_that_fails_at_once_leaves_nothing(slices, temporary, out):
    windows = tw.windows(slices, (48, 32, 32))
    with pytest.raises(ZeroDivisionError):
        tw.predict(lambda batch: 1 // 0, windows, batch_size=2, memory="12MB", out=out and temporary / out)
    assert not list(temporary.iterdir())


def test_all_epochs_share_one_copy_until_the_windows_go(slices, tmp_path, temporary, traffic):
    windows = tw.windows(slices, (48, 32, 32))
    for epoch in range(3):
        batches = windows.batches(4, shuffle=True, seed=0, epoch=epoch, memory="8MB")
        assert sorted(i for batch in batches for i in batch.index) == list(range(80))
    assert set(traffic.of(traffic.decoded, tmp_path / "in").values()) == {1} and len(copies(temporary)) == 1
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(batches))[3].data, batches[3].data)
    del windows
    gc.collect()
    assert len(batches[0]) == 4
    del batches
    gc.collect()
    assert not list(temporary.iterdir())


@pytest.mark.parametrize("start", ["fork", "forkserver"])
def test_dataloader_workers_share_one_copy(slices, tmp_path, start):
    windows = tw.windows(slices, (48, 32, 32))
    dataset = IterableDataset(windows, shuffle=True, seed=0, memory="8MB", scratch=tmp_path / "fast")
    shutil.rmtree(tmp_path / "in" / "c")
    loader = torch.utils.data.DataLoader(dataset, 8, num_workers=2, multiprocessing_context=start)
    corners = torch.cat([batch[:, 0, 0, 0] for batch in loader])
    assert sorted(corners.tolist()) == sorted(CELLS[0, ::32, ::32].ravel().tolist())
    assert len(copies(tmp_path / "fast")) == 1


def test_the_flag_and_the_progress(slices, tmp_path, capsys):
    flags = ["--axes", "zyx", "--chunks", "48,32,32", "--memory", "12MB", "--progress"]
    for scratch, copied in ((str(tmp_path / "fast"), True), ("none", False)):
        assert not main(
            ["pyramid", str(tmp_path / "in"), str(tmp_path / f"{copied}"), *flags, "--scratch", scratch]
        )
        assert ("copy to scratch" in capsys.readouterr().err) == copied
    assert not list((tmp_path / "fast").iterdir())


@pytest.mark.parametrize(
    ("scratch", "message"),
    [(True, "must be a folder"), ("o/tmp", "inside out"), ("in/zarr.json", "not a folder")],
)
def test_a_scratch_that_cannot_work_is_refused(slices, tmp_path, monkeypatch, scratch, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        tw.pyramid(slices, "o", scratch=scratch, **TALL)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_the_stored_fixture(stored_fixture):
    scratch = Scratch(Location.of(stored_fixture("scratch_v1")), durable=True)
    array = scratch.array("numbers", (5, 7), np.dtype("<i2"), (3, 7), (2, 4), (2, 4))
    assert array.stored(whole((5, 7))).all()
    np.testing.assert_array_equal(array.read(whole((5, 7))), np.arange(35).reshape(5, 7))
