"""transform, Table, rebatch and split.

datasets maps on one process and on two.
"""

import inspect
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy as np
import skimage.data
import tensorstore as ts
import zarr
from sklearn.model_selection import GroupShuffleSplit

import tilewise as tw
from benchmarks.harness import peak_above_idle, race, timed

COUNT = 27_000
CASE = "27,000 × (64×64×3, label, name)"


def make_patches(count):
    """Distinct 64 × 64 crops of real photographs, which compress as imagery does."""
    rng = np.random.default_rng(0)
    photos = [skimage.data.astronaut(), skimage.data.coffee(), skimage.data.chelsea()]
    patches = np.empty((count, 64, 64, 3), np.uint8)
    for i in range(count):
        photo = photos[i % 3]
        y, x = rng.integers(0, np.subtract(photo.shape[:2], 64))
        patches[i] = photo[y : y + 64, x : x + 64]
    return patches


def sample_maker(patches):
    def sample(i):
        return {"image": patches[i % len(patches)], "label": i % 10, "name": f"patch_{i}.jpg"}

    return sample


def bulk_write(path, like, columns):
    """Ready arrays into the layout and codecs of the table `like`, each in one call of its fastest writer."""
    writes = []
    for name, values in columns.items():
        array = zarr.from_array(path / name, data=zarr.open_array(like / name), write_data=False)
        if values.dtype.kind != "T":
            store = ts.open({"driver": "zarr3", "kvstore": f"file://{path / name}"}).result()
            writes.append(store.write(values, can_reference_source_data_indefinitely=True))
        else:
            array[:] = values
    for write in writes:
        write.result()


def hugging_face(path, sample, processes=None):
    """An image as Array3D is its fastest form to write and to read: Image would encode a PNG."""
    import datasets

    datasets.disable_progress_bars()
    features = {
        "image": datasets.Array3D((64, 64, 3), "uint8"),
        "label": datasets.Value("int64"),
        "name": datasets.Value("string"),
    }
    numbers = datasets.Dataset.from_dict({"i": np.arange(COUNT)})
    path.mkdir()
    return numbers.map(
        sample,
        input_columns="i",
        remove_columns="i",
        features=datasets.Features(features),
        cache_file_name=str(path / "data.arrow"),
        num_proc=processes,
        new_fingerprint="samples",  # Else it would hash all the patches.
    )


def writing_and_reading(report, folder):
    patches = make_patches(COUNT)
    sample = sample_maker(patches)
    names = np.array([f"patch_{i}.jpg" for i in range(COUNT)], "T")
    columns = {"image": patches, "label": np.arange(COUNT) % 10, "name": names}
    paths = (folder / f"scratch/{i}" for i in itertools.count())
    table = tw.transform(sample, range(COUNT), folder / "table.zarr")
    theirs = hugging_face(folder / "datasets", sample).with_format("numpy", dtype=None)
    bulk_write(folder / "bulk", folder / "table.zarr", columns)
    for name, values in columns.items():
        assert np.array_equal(table[name], values)
        assert np.array_equal(zarr.open_array(folder / "bulk" / name)[-100:], values[-100:])
        assert np.array_equal(theirs[-100:][name], values[-100:])

    best = np.full(6, np.inf)
    for _ in range(5):
        (folder / "scratch").mkdir()
        times = race(
            lambda: tw.transform(sample, range(COUNT), next(paths)),
            lambda: tw.transform(sample, range(COUNT), next(paths), one_to_one=True),
            lambda: tw.transform(None, map(sample, range(COUNT)), next(paths)),
            lambda: bulk_write(next(paths), folder / "table.zarr", columns),
            lambda: hugging_face(next(paths), sample),
            lambda: hugging_face(next(paths), sample, 2),
            rounds=1,
        )
        best = np.minimum(best, times)
        shutil.rmtree(folder / "scratch")
    ours, direct, stream, bulk, *peers = best
    report.within(f"transform, {CASE}", "one bulk write of ready arrays", ours, bulk, at_most=1.2)
    report.within("transform, the same with one_to_one", "one bulk write of ready arrays", direct, bulk)
    report.within("transform, the same from a stream", "one bulk write of ready arrays", stream, bulk)
    report.faster(f"transform, {CASE}", "datasets' map (uncompressed)", ours, min(peers), at_least=4)
    reading(report, folder / "table.zarr", theirs, patches)


def reading(report, path, theirs, patches):
    def our_epoch(memory=None):
        batches = tw.Table(path).batches(256, shuffle=True, seed=0, memory=memory)
        return sum(int(batch.data["image"][:, 0, 0, 0].sum()) for batch in batches)

    def their_epoch():
        return sum(int(batch["image"][:, 0, 0, 0].sum()) for batch in theirs.shuffle(seed=0).iter(256))

    assert our_epoch() == our_epoch("64MB") == their_epoch() == patches[:, 0, 0, 0].sum()
    whole, blocks, peer = race(our_epoch, lambda: our_epoch("64MB"), their_epoch, rounds=3)
    report.faster("shuffled batches of 256, first epoch", "datasets", whole, peer, at_least=5)
    report.faster("shuffled batches of 256, within 64 MB", "datasets", blocks, peer)

    table, rows = tw.Table(path), np.random.default_rng(0).integers(0, COUNT, 1000).tolist()
    ours, peer = race(lambda: [table[i] for i in rows], lambda: [theirs[i] for i in rows], rounds=3)
    report.faster("1,000 random rows, one at a time", "datasets", ours, peer, at_least=1.5)


def memory(report, folder):
    setup = "\n".join(
        [
            "import numpy as np, skimage.data, tilewise as tw",
            inspect.getsource(make_patches),
            inspect.getsource(sample_maker),
            "sample, transform = sample_maker(make_patches(2000)), tw.transform",
        ]
    )
    for count in (COUNT, 10 * COUNT):
        peak = peak_above_idle(setup, f"transform(sample, range({count}), {str(folder / 'big.zarr')!r})")
        shutil.rmtree(folder / "big.zarr")
        report.figure(f"transform, {count:,} samples", "peak above idle", peak / 1e6, " MB", at_most=150)


def pure_python(report, folder):
    def slow(i):
        total = 0
        for k in range(30_000):
            total = (total * 31 + k + i) % 1_000_003
        return {"total": total}

    paths = (folder / f"slow{i}.zarr" for i in itertools.count())
    times, totals = {1: [], 2: []}, []
    for workers in (1, 2) * 3:
        tw.transform(slow, range(200), next(paths), executor="processes", workers=workers)  # Starts them.
        took, table = timed(
            lambda n=workers: tw.transform(slow, range(3000), next(paths), executor="processes", workers=n)
        )
        times[workers].append(took)
        totals.append(table["total"][:].tolist())
    assert all(total == totals[0] for total in totals)
    report.gain(
        "transform, pure-Python fn, two processes", "on one", min(times[2]), min(times[1]), at_least=1.7
    )


def rebatching(report):
    make = "groups = [np.full((n, 1280), i, 'float32') for i, n in enumerate([10] + [1000] * 500)]"
    groups = [np.full((n, 1280), i, "float32") for i, n in enumerate([10] + [1000] * 500)]

    def ours():
        return np.concatenate([batch[::100, 0].copy() for batch in tw.rebatch(groups, 5000)])

    assert np.array_equal(ours(), np.concatenate(groups)[::100, 0])
    case = "rebatch, 500,010 × 1280 float32, size 5000"
    report.within(case, "one np.concatenate", *race(ours, lambda: np.concatenate(groups)), at_most=0.6)
    groups.clear()
    setup = f"import numpy as np, tilewise as tw\n{make}\nnext(tw.rebatch(groups, 5000))"
    peak = peak_above_idle(setup, "for batch in tw.rebatch(groups, 5000): pass")
    report.figure(case, "peak above idle, Numba loaded", peak / (5000 * 1280 * 4), " batches", at_most=3)


def splitting(report):
    rng = np.random.default_rng(0)
    distinct, runs = rng.permutation(10**6), np.arange(10**6) // 50
    texts = np.strings.add("image_", distinct.astype("U7"))
    cases = {
        "distinct integers": distinct,
        "integers in 20,000 runs": runs,
        "integers, 20,000 groups mixed": rng.permutation(runs),
        "distinct strings": texts,
        "Python strings in 20,000 runs": np.sort(texts[runs]).astype(object),
    }
    for name, ids in cases.items():

        def ours(ids=ids):
            return tuple(tw.split(ids, {"train": 0.8, "val": 0.2}).values())

        def theirs(ids=ids):
            return next(GroupShuffleSplit(1, test_size=0.2, random_state=0).split(ids, groups=ids))

        for train, val in (ours(), theirs()):
            assert abs(len(val) - 200_000) <= 50 and set(ids[val].tolist()).isdisjoint(ids[train].tolist())
        report.faster(
            f"split, a million {name}", "GroupShuffleSplit", *race(ours, theirs, rounds=5), at_least=3
        )


def first_calls(report, folder):
    calls = {
        "transform": f"tw.transform(None, [{{'x': 1}}], {str(folder / 'first.zarr')!r})",
        "split": "tw.split(range(10), {'a': 0.5, 'b': 0.5})",
        "rebatch, large batches": "next(tw.rebatch([np.ones((5000, 1280), 'float32')], 5000))",
    }
    for name, call in calls.items():
        script = f"""
            import time, numpy as np, tilewise as tw
            start = time.perf_counter()
            {call}
            print(time.perf_counter() - start)
        """
        took = float(subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)]))
        report.figure(f"{name}, first call in a process", "imports and cached kernels", took, " s")


def run(report):
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    report.uses("datasets", "scikit-learn")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        writing_and_reading(report, folder)
        memory(report, folder)
        pure_python(report, folder)
        rebatching(report)
        splitting(report)
        first_calls(report, folder)
