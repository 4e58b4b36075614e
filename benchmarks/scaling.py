"""Clusters and S3 on loopback, with two workers, and plans for very large volumes."""

import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import dask.array
import numpy as np
import zarr

import tilewise as tw
from benchmarks.data import flyem, stored, terrain
from benchmarks.harness import race, race_writing
from tests import servers


def clusters(report, folder):
    source, case = (
        stored(folder / "in", np.tile(flyem("image"), (2, 1, 1)), 64, 256),
        "1024×512×512 mean pyramid",
    )

    def ours(executor, out):
        return tw.pyramid(source, out, method="mean", executor=executor)

    def coarsen(client, out):
        level = dask.array.from_zarr(source, chunks=256)
        for number in range(len(expected)):
            client.compute(level.to_zarr(out / str(number), compute=False)).result()
            finer = dask.array.from_zarr(out / str(number)).rechunk(256)
            level = dask.array.coarsen(np.mean, finer, dict.fromkeys(range(3), 2)).round().astype("uint8")

    def beside_threads(name, executor, *others):
        np.testing.assert_array_equal(ours(executor, folder / name)[-1], expected[-1])
        mine, threads, *rest = race_writing(
            partial(ours, executor), partial(ours, "threads"), *others, rounds=4
        )
        report.within(f"{case}, on {name}", "threads", mine, threads, 1.5)
        return mine, *rest

    expected = ours("threads", folder / "threads")
    with servers.dask_cluster() as client:
        coarsen(client, folder / "coarsen")
        np.testing.assert_array_equal(zarr.open_array(folder / "coarsen/2")[:], expected[2])
        times = beside_threads("Dask", client, partial(coarsen, client))
        report.faster(f"{case}, on Dask", "dask.array.coarsen for each level", *times, 3)
    with servers.ray_cluster():
        beside_threads("Ray", "ray")


def plans(report, folder):
    def planner(job, side):
        path = folder / f"{job.__name__}{side}"
        zarr.create_array(path, shape=(side,) * 3, dtype="u1", chunks=(64,) * 3, dimension_names=list("zyx"))
        if job is tw.predict:
            return lambda: tw.plan(job, abs, tw.windows(path, 64, overlap=8), batch_size=4, out=folder / "o")
        return partial(tw.plan, job, path, folder / "o", method="mean")

    for job in (tw.pyramid, tw.predict):
        large, small = planner(job, 46_416), planner(job, 4_642)
        report.within(f"plan of {job.__name__}, 100 TB", "one for 100 GB", *race(large, small), 2)
        tracemalloc.start()
        large()
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        report.figure(f"plan of {job.__name__}, 100 TB", "allocated at the peak", peak, " MB", at_most=100)


def slow_s3(report, folder):
    scene = terrain(4096, 4096)
    with servers.s3_server() as s3:
        how = {"chunks": 256, "shards": None, "storage_options": s3.options}
        array, s3.delay = tw.downsample(scene, 1, out="s3://bucket/scene", **how), 0.05

        def ours():
            return np.concatenate([batch.data for batch in tw.windows(array, 256).batches(4)])

        def one_by_one():
            corners = range(0, 4096, 256)
            return np.stack(
                [array.variable[y : y + 256, x : x + 256].values for y in corners for x in corners]
            )

        np.testing.assert_array_equal(ours(), one_by_one())
        times = *race(ours, rounds=5), *race(one_by_one, rounds=1)
        report.gain(
            "256 chunks from S3, 50 ms added to each request", "asking for one after another", *times, 8
        )


def run(report):
    report.uses("dask", "ray", "moto")
    for cases in (clusters, plans, slow_s3):
        with tempfile.TemporaryDirectory() as folder:
            cases(report, Path(folder))
