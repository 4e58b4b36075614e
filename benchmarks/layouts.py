"""Awkward layouts at 40 MB and 400 MB, with `memory="128MB"` and a model that returns its input. The floor is one
plain read by the format's usual library, plus tensorstore's write of the result, if there is one. Each row is the
worst of four jobs: ordered batches, shuffled batches, `predict` and `pyramid`. Each layout has a process of its own.
The one strip of 400 MB is a single chunk, which no budget below its size can hold; tilewise warns of it."""

import itertools
import json
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import zarr

import tilewise as tw
from benchmarks.data import bulk, write_like
from benchmarks.harness import counting, peak_of, race_writing, timed
from benchmarks.layout_files import LAYOUTS, as_zarr

BUDGET = 128_000_000


def identity(batch):
    return batch


def jobs_of(layout, path):
    """For each job, a function of `out` that runs it, and one that plans it if it has a plan."""
    data = tw.open(path)
    keywords = layout.windows(data.shape)

    def batches(shuffle):
        made = tw.windows(data, **keywords).batches(layout.batch_size, shuffle=shuffle, seed=0, memory=BUDGET)
        deque(made, maxlen=0)

    def predict(out, call=lambda job, *given, **named: job(*given, **named)):
        windows = tw.windows(data, **keywords)

        model = (lambda batch: batch[:, 1, 1]) if "at" in keywords else identity
        return call(tw.predict, model, windows, batch_size=layout.batch_size, out=out, memory=BUDGET)

    def pyramid(out, call=lambda job, *given, **named: job(*given, **named)):
        return call(tw.pyramid, data, out, method="mean", memory=BUDGET)

    jobs = {"ordered": lambda out: batches(False), "shuffled": lambda out: batches(True)}
    return data, jobs | {"predict": predict, "pyramid": pyramid}


def seconds_to_write(out):
    """tensorstore's write of the arrays in `out`, from memory."""
    folders = [
        file.parent for file in out.rglob("zarr.json") if json.loads(file.read_text())["node_type"] == "array"
    ]
    arrays = {
        folder: bulk(folder).read().result() for folder in folders if zarr.open_array(folder).size > 1e4
    }

    def write(new):
        for number, (like, values) in enumerate(arrays.items()):
            write_like(new / str(number), like, values)

    return race_writing(write, rounds=1)[0]


def measure(layout, shape, folder, rounds):
    layout.write(path := folder / layout.file, layout.values(shape))
    read = min(timed(lambda: layout.read(path))[0] for _ in range(2))
    data, jobs = jobs_of(layout, path)
    for name, job in jobs.items():
        out, plan = folder / "out", None
        if name in ("predict", "pyramid"):
            plan = job(out, tw.plan).memory
        with counting(data) as seen:
            counted, peak = timed(partial(peak_of, partial(job, out)))
        floor = read + (seconds_to_write(out) if plan else 0)
        shutil.rmtree(out, ignore_errors=True)
        took = min([counted, *race_writing(job, rounds=rounds)])
        yield (
            name,
            {"decodes": seen.total() / len(seen), "peak": peak, "plan": plan, "time": took, "floor": floor},
        )


def measure_sizes(name):
    """The first pass over the smaller size only compiles and imports what the jobs need."""
    layout, found = LAYOUTS[name], []
    for shape, rounds in zip((layout.shapes[0], *layout.shapes), (0, 2, 1), strict=True):
        with tempfile.TemporaryDirectory() as folder:
            found.append(dict(measure(layout, shape, Path(folder), rounds)))
    return found[1:]


def layouts(report):
    for name in LAYOUTS:
        command = [sys.executable, "-W", "ignore", "-m", "benchmarks.layouts", name]
        small, large = json.loads(subprocess.check_output(command))

        def worst(measure, target, value, jobs=(), sizes=(("40 MB", small), ("400 MB", large)), name=name):
            values = {f"{job}, {size}": value(some[job]) for size, some in sizes for job in jobs or some}
            which = max(values, key=values.get)
            report.figure(name, measure, values[which], "×", at_most=target, detail=which)

        worst("each chunk is decoded", 2 if name == "overlap" else 1.5, lambda job: job["decodes"])
        worst("the budget, resident at the peak", 1.25, lambda job: job["peak"] / BUDGET)
        worst("plan.memory", 1, lambda job: job["peak"] / job["plan"], ("predict", "pyramid"))
        worst("the time of the floor", 3, lambda job: job["time"] / job["floor"])
        growth = {job: large[job]["time"] / small[job]["time"] for job in large}
        worst("the time, for ten times the data", 12, float, sizes=[("400 MB", growth)])


def huge_plan(report, folder):
    slices = zarr.create_array(
        folder / "slices", shape=(2000, 8192, 8192), dtype="u2", chunks=(1, 8192, 8192)
    )
    plan = tw.plan(tw.pyramid, slices, folder / "out", method="mean", axes="zyx")
    report.figure(
        "Plan for 268 GB of slices", "its size is read", plan.bytes_read / slices.nbytes, "×", at_most=2.5
    )


def sparse(report, folder):
    """The mask is read when the windows are made, which is not timed."""

    def job(side):
        store = zarr.create_array(folder / str(side), shape=(side, side), dtype="f4", chunks=(512, 512))
        mask = np.zeros((side, side), bool)
        for y, x in itertools.product(range(0, side, side // 4), range(0, side, side // 5)):
            store[y, x] = mask[y, x] = True
        windows = tw.windows(store, 256, where=mask)
        return lambda out: tw.predict(identity, windows, out=out, memory=BUDGET)

    large, small = race_writing(job(32000), job(10120), rounds=3)
    report.within("20 windows of 32,000²", "20 windows of a tenth of the area", large, small, 2)


def long_and_ragged(report, folder):
    as_zarr(3, 2**18)(folder / "long", np.ones((3, 13_000_000), "u2"))
    rows = [10] * 200 + [10**6] * 300

    def pyramid(out):
        tw.pyramid(folder / "long", out, method="mean", memory=BUDGET)

    def transform(out):
        schema = {"values": tw.Field("float32", (None,))}
        tw.transform(lambda n: {"values": np.ones(n, "f4")}, rows, out, schema=schema, memory=BUDGET)

    for case, job in {
        "Pyramid of 3 × 13 million": pyramid,
        "Tiny ragged rows, then 4 MB ones": transform,
    }.items():
        job(folder / f"warm {job.__name__}")
        peak = peak_of(partial(job, folder / job.__name__))
        report.figure(case, "the budget, resident at the peak", peak / BUDGET, "×", at_most=1.25)


def run(report):
    report.uses("rasterio", "tifffile", "netCDF4")
    layouts(report)
    for cases in (huge_plan, sparse, long_and_ragged):
        with tempfile.TemporaryDirectory() as folder:
            cases(report, Path(folder))


if __name__ == "__main__":
    print(json.dumps(measure_sizes(sys.argv[1])))
