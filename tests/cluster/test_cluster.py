"""Jobs from bucket to bucket, on hosts that share no disk, and through faults. `make test-cluster` runs them."""

import os
import shutil
import time
from collections import Counter
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import on_hosts
import pytest
from hosts import hosts, obstacle
from on_hosts import JOBS, run

import tilewise

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def machines():
    if why := obstacle() or (
        "TILEWISE_WEED" not in os.environ and "make test-cluster installs SeaweedFS for it"
    ):
        pytest.skip(why)
    with hosts(7) as (store, scheduler, driver, other, *workers):
        address = f"tcp://{scheduler.address}:8786"
        unseen = "--no-dashboard", "--dashboard-address", "127.0.0.1:0"

        def start_worker(host, **environment):
            how = "--host", host.address, "--nthreads", "1", "--no-nanny", "--memory-limit", "0", *unseen
            host.start("-m", "distributed.cli.dask_worker", address, *how, IS_WORKER="1", **environment)

        scheduler.start("-m", "distributed.cli.dask_scheduler", "--host", scheduler.address, *unseen)
        store.start()
        options = store.call(on_hosts.start_store, store.address)

        def start_driver(host):
            host.kill()
            host.start()
            host.call(on_hosts.connect, address, options)

        start_driver(driver)
        driver.call(on_hosts.make_inputs)
        expected = cache(lambda job: driver.call(run, job, "threads"))
        yield SimpleNamespace(**locals())
        store.call(on_hosts.stop_store)


@pytest.fixture
def cluster(machines):
    """With whatever an earlier test has killed, or left in the middle of a job, started again."""
    for host in (machines.driver, machines.other):
        if host.process is None or host.is_busy:
            machines.start_driver(host)
    for host in machines.workers:
        if host.process is None or host.process.poll() is not None:
            host.kill()
            machines.start_worker(host)
    machines.driver.call(on_hosts.wait_for_workers, [host.address for host in machines.workers])
    return machines


def until(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("The job did not get that far.")


def begun(cluster, host, folder, keywords=()):
    """Returns once the job has stored a few of its 30 shards."""
    host.send(run, "dense.zarr", folder, keywords)
    until(lambda: len(cluster.store.call(on_hosts.shards_written, f"/{folder}/")) >= 4)


@pytest.mark.parametrize("job", JOBS)
def test_a_job_gives_what_threads_give(cluster, job):
    assert cluster.driver.call(run, job, "calm") == cluster.expected(job)
    assert not cluster.driver.call(on_hosts.hidden_keys, "calm")


@pytest.mark.parametrize("role", ["out", "source"])
def test_a_private_path_is_refused(cluster, role):
    with pytest.raises(FileNotFoundError, match=r"cannot reach /.*/own\.zarr"):
        cluster.driver.call(on_hosts.with_a_private_path, role)
    assert not cluster.store.call(on_hosts.shards_written, "/refused/")


def test_a_worker_with_another_tilewise_is_refused(cluster, tmp_path):
    shutil.copytree(Path(tilewise.__file__).parent, tmp_path / "tilewise", ignore=lambda *_: ["__pycache__"])
    (tmp_path / "tilewise" / "newer.py").write_text("NEW = True")
    *others, odd = cluster.workers
    odd.kill()
    cluster.driver.call(on_hosts.wait_for_workers, [host.address for host in others])
    cluster.start_worker(odd, PYTHONPATH=str(tmp_path))
    cluster.driver.call(on_hosts.wait_for_workers, [host.address for host in cluster.workers])
    try:
        with pytest.raises(RuntimeError, match=f"{odd.address}.* has another tilewise"):
            cluster.driver.call(run, "label.zarr", "refused")
    finally:
        odd.kill()
        cluster.driver.call(on_hosts.wait_for_workers, [host.address for host in others])


@pytest.mark.parametrize("fault", ["killed", "cut off"])
@pytest.mark.parametrize("job", ["dense.zarr", "{name}.tif"])
def test_a_lost_worker(cluster, job, fault):
    expected, folder, (lost, *_) = cluster.expected(job), f"{fault} {job[-3:]}", cluster.workers
    if job == "dense.zarr":
        begun(cluster, cluster.driver, folder)
    else:
        cluster.driver.send(run, job, folder)
        # The job's lease, and one for each worker's scene.
        until(
            lambda: sum(key.endswith("lock") for key in cluster.other.call(on_hosts.hidden_keys, folder)) == 4
        )
    if fault == "killed":
        lost.kill()
    else:
        with lost.cut_off():
            time.sleep(20)
    assert cluster.driver.receive() == expected
    if fault == "cut off":
        time.sleep(5)  # It is back, and goes on with its old task.
        assert cluster.driver.call(run, job, folder, {"if_exists": "resume"}) == expected
        lost.kill()
    cluster.driver.call(on_hosts.wait_for_workers, [host.address for host in cluster.workers[1:]])


def test_a_second_job_is_refused_and_a_killed_one_is_resumed_elsewhere(cluster):
    expected, first, resume = cluster.expected("dense.zarr"), cluster.other, {"if_exists": "resume"}
    begun(cluster, first, "driver", {"workers": 1})
    with pytest.raises(FileExistsError, match="Another job is writing"):
        cluster.driver.call(run, "dense.zarr", "driver", resume)
    first.kill()
    done = set(cluster.store.call(on_hosts.shards_written, "/driver/"))
    assert len(done) < 30 and cluster.driver.call(run, "dense.zarr", "driver", resume) == expected
    writes = Counter(cluster.store.call(on_hosts.shards_written, "/driver/"))
    assert len(writes) == 30 and {writes[shard] for shard in done} == {1}


@pytest.mark.parametrize("job", ["dense.zarr", "cog.tif", "label.zarr", "polygons.gpkg", "{name}.tif"])
def test_a_tenth_of_requests_fail(cluster, job):
    expected = cluster.expected(job)
    cluster.store.call(on_hosts.fail_requests, 0.1)
    try:
        assert cluster.driver.call(run, job, "busy") == expected
    finally:
        cluster.store.call(on_hosts.fail_requests, 0)


def test_the_store_is_away_for_a_while(cluster):
    expected = cluster.expected("dense.zarr")
    begun(cluster, cluster.driver, "away")
    with cluster.store.cut_off():
        time.sleep(10)
    assert cluster.driver.receive() == expected


def test_the_store_stays_away(cluster):
    """The job must fail while the store is still cut off."""
    begun(cluster, cluster.driver, "gone", {"storage_options": cluster.options | {"timeout": 5}})
    with cluster.store.cut_off(), pytest.raises(TimeoutError, match=r"s3://bucket/.* did not answer"):
        cluster.driver.receive()
