"""Dask workers of one thread each, and SeaweedFS as S3, all on one machine's loopback. The model that sleeps takes
0.25 s for each of 512 windows, which are a shard each. The driver's bytes are those that its process sends and
receives, by the kernel's count, for 2.1 GB of `float32` in chunks of 512². A prediction's are nearly all for the first
window, which the driver reads to learn the model's output, so they do not grow with the data.
From bucket to bucket, a 3 × 3 mean runs over 8192²
`float32` in zstd chunks of 1024², on four workers with 1 GB each, through a relay that holds each request back. The
peers use obstore, and write the same chunks. Dask's scheduler runs in the driver's process. The time of an empty
task is mostly its, and so is the memory: it keeps about 0.7 kB for each, by `tracemalloc`.
"""

import os
import re
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import cubed
import dask.array
import numpy as np
import obstore.store
import zarr
from cubed.runtime.executors.dask import DaskExecutor

import tilewise as tw
from benchmarks.data import terrain
from benchmarks.harness import peak_of, race, timed
from tests import servers
from tilewise.runtime.executors import choose_executor

LAYOUT = {"chunks": 1024, "shards": None}


@contextmanager
def relayed(port, delay):
    """The `storage_options` that reach the server through a relay."""
    command = [sys.executable, "-m", "benchmarks.relay", str(port), str(delay)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as relay:
        try:
            yield {"endpoint": f"http://127.0.0.1:{int(relay.stdout.readline())}", "region": "us-east-1"}
        finally:
            relay.kill()


def new_url():
    return f"s3://bucket/{uuid.uuid4().hex}"


def smooth(cells):
    """Without the rim of one cell."""
    rows = cells[..., :-2, :] + cells[..., 1:-1, :] + cells[..., 2:, :]
    return (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / np.float32(9)


def predict(client, options, source="s3://bucket/scene"):
    windows = tw.windows(source, 1024, halo=1, pad=0, storage_options=options)
    return tw.predict(
        smooth,
        windows,
        batch_size=1,
        out=new_url(),
        executor=client,
        memory="4GB",
        storage_options=options,
        **LAYOUT,
    )


def speed_up(report, options):
    how = {"chunks": 64, "shards": None, "storage_options": options}
    source, times = tw.save(terrain(2048, 1024), new_url(), **how), {}

    def run(client, seconds):
        def model(batch):
            time.sleep(seconds)
            return batch

        return tw.predict(
            model, tw.windows(source, 64), batch_size=1, out=new_url(), executor=client, memory="8GB", **how
        )

    for workers in (1, 4, 16):
        with servers.dask_cluster(workers) as client:
            run(client, 0.01)
            times[workers] = race(partial(run, client, 0.25), rounds=1 + (workers > 4))[0]
    for workers in (4, 16):
        share, detail = (
            100 * times[1] / times[workers] / workers,
            f"{times[workers]:.3g} s against {times[1]:.3g} s",
        )
        report.figure(
            f"a model that sleeps, {workers} workers",
            "of linear speed-up",
            share,
            "%",
            at_least=90,
            detail=detail,
        )


def traffic():
    """The bytes so far on each of this process's open connections."""
    lines = subprocess.check_output(["ss", "-tinpHO"], text=True).splitlines()
    return {
        tuple(line.split()[3:5]): sum(map(int, re.findall(r"bytes_(?:sent|received):(\d+)", line)))
        for line in lines
        if f"pid={os.getpid()}," in line
    }


def traffic_of(job):
    """It looks again and again, since a connection takes its count with it when it closes."""
    seen = dict(before := traffic())
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(job)
        while wait([running], 0.2).not_done:
            seen |= traffic()
        running.result()
    return sum((seen | traffic()).values()) - sum(before.values())


def through_the_driver(report, client, options):
    cells = np.tile(terrain(8192, 8192).values.astype("f4"), (4, 2))
    tw.save(cells, source := new_url(), chunks=512, shards=2048, storage_options=options)
    pyramid = partial(tw.pyramid, source, method="mean", axes="yx", executor=client, storage_options=options)
    for case, job in {
        "a dense prediction": partial(predict, client, options, source),
        "a pyramid": lambda: pyramid(new_url()),
    }.items():
        passed = traffic_of(job)
        share, detail = 100 * passed / cells.nbytes, f"{passed / 1e6:.2g} MB"
        report.figure(case, "of the data passes through the driver", share, "%", at_most=1, detail=detail)


def beside_peers(report, client, near, far):
    def store(url):
        keys = {"access_key_id": "testing", "secret_access_key": "testing"}
        found = obstore.store.from_url(url, **keys, **far, client_options={"allow_http": True})
        return zarr.storage.ObjectStore(found)

    def arrays():
        source = zarr.open_array(store("s3://bucket/scene/data"), mode="r")
        return source, zarr.create_array(
            store(new_url()), shape=source.shape, chunks=source.chunks, dtype="f4"
        )

    def by_dask():
        source, target = arrays()
        cells = dask.array.from_zarr(source).map_overlap(
            smooth, 1, 0, trim=False, chunks=source.chunks, dtype="f4"
        )
        client.gather(client.compute(dask.array.store(cells, target, lock=False, compute=False)))
        return target

    def by_cubed():
        source, target = arrays()
        cells = cubed.from_array(
            source, spec=cubed.Spec(allowed_mem="1GB", intermediate_store=store(new_url()))
        )
        cells = cubed.map_overlap(
            smooth, cells, dtype="f4", chunks=cells.chunks, depth=1, boundary=0, trim=False
        )
        # Its check of the workers' memory finds no workers with this release of distributed.
        with mock.patch("cubed.runtime.executors.dask.check_runtime_memory"):
            cubed.store(
                [cells],
                [target],
                executor=DaskExecutor(),
                compute_kwargs={"address": client.scheduler.address},
            )
        return target

    zarr.config.set({"async.concurrency": 64})
    expected = predict(client, near)[:1100, :1100].values
    for peer in (by_dask, by_cubed):
        np.testing.assert_array_equal(peer()[:1100, :1100], expected)
    ours, at_once, *peers = race(
        partial(predict, client, far), partial(predict, client, near), by_dask, by_cubed, rounds=3
    )
    case = "bucket to bucket, 30 ms a request"
    report.within(case, "the same with no delay", ours, at_once, 1.5)
    for peer, theirs in zip(("dask's map_overlap", "cubed"), peers, strict=True):
        report.faster(case, peer, ours, theirs, 1)
    opened = (
        tw.open("s3://bucket/scene", storage_options=far),
        zarr.open_array(store("s3://bucket/scene/data")),
    )
    times = race(*(lambda array=array: np.asarray(array[:-1]) for array in opened), rounds=3)
    report.faster("reading that scene in one process, once open", "zarr with obstore", *times)


def empty_tasks(report, client):
    def run(count):
        for _ in choose_executor(client, None).map(abs, range(count), ordered=False):
            pass

    run(1000)
    found = {}
    for count in (20_000, 200_000):
        start = time.process_time()
        took, peak = timed(lambda count=count: peak_of(partial(run, count)))
        found[count] = took, peak, time.process_time() - start
    (few, few_peak, _), (took, peak, busy) = found.values()
    case = "200,000 empty tasks"
    report.within(case, "20,000", took, few, 12)
    report.figure(case, "more in the driver", peak / 1e6, " MB", detail=f"{few_peak / 1e6:.2g} MB for 20,000")
    report.figure(case, "a second, with the scheduler and the workers on the same cores", 200_000 / took)
    report.figure(case, "for each second of processor time in the driver and the scheduler", 200_000 / busy)


@contextmanager
def bucket():
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, servers.AWS_ENVIRONMENT))
        port = stack.enter_context(servers.seaweedfs(os.environ["TILEWISE_WEED"]))
        near, far = (stack.enter_context(relayed(port, delay)) for delay in (0, 0.03))
        servers.make_bucket(near["endpoint"])
        tw.save(
            terrain(8192, 8192).astype("f4").rename("data"),
            "s3://bucket/scene",
            storage_options=near,
            **LAYOUT,
        )
        yield near, far


def run(report):
    report.uses("dask", "cubed", "obstore")
    with bucket() as (near, far):
        speed_up(report, near)
        with servers.dask_cluster(4) as client:
            beside_peers(report, client, near, far)
            through_the_driver(report, client, near)
            empty_tasks(report, client)
