"""Tasks on the user's Ray cluster."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from tilewise.runtime.executors.base import GRACE, Packed, Remote
from tilewise.runtime.extras import require
from tilewise.runtime.machine import share_cores
from tilewise.runtime.shipping import work
from tilewise.runtime.surroundings import require_fit

ray = require("ray", "ray")
_OnNode = require("ray.util.scheduling_strategies", "ray").NodeAffinitySchedulingStrategy


def tilewise_task(token: str, payload: list[Any], task: bytes) -> bytes | None:
    share_cores(1)
    # Inside a list, the reference is not fetched for each task.
    return work(token, partial(ray.get, payload[0]), task)


_TASK = ray.remote(tilewise_task)
# Ray would end a worker after each task on a GPU, and the model would be loaded again for the next.
_GPU_TASK = ray.remote(num_gpus=1, max_calls=0)(tilewise_task)


class Ray(Remote):
    name = "ray"

    def __init__(self, workers: int | None) -> None:
        if not ray.is_initialized():
            raise RuntimeError(
                'executor="ray" needs a connected cluster. First run `ray.init(address)`, or `ray.init()` '
                "for one on this machine."
            )
        cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        self.workers = workers or max(sum(cores), 1)
        self.per_machine = min(self.workers, max(*cores, 1))
        self.queues = self.workers >= sum(cores)

    def prepare(self, fn: Callable[[Any], Any]) -> Packed:
        packed = super().prepare(fn)
        if packed.needs_gpu and not ray.cluster_resources().get("GPU"):
            raise ValueError(
                'The model is on a GPU, and the Ray cluster has none. Add one, or use device="cpu".'
            )
        return packed

    def require_reach(self, prepared: Sequence[Packed], written: Sequence[str]) -> None:
        def ask(inspect: Any) -> Any:
            nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
            on_each = [
                ray.remote(inspect)
                .options(num_cpus=0, scheduling_strategy=_OnNode(node["NodeID"], False))
                .remote()
                for node in nodes
            ]
            return dict(zip((node["NodeManagerAddress"] for node in nodes), ray.get(on_each), strict=True))

        require_fit(ask, [path for packed in prepared for path in packed.paths], written)

    @contextmanager
    def _connect(self, packed: Packed) -> Iterator[Callable[[bytes], Future[Any]]]:
        payload, running, remote = ray.put(packed.payload), set(), _GPU_TASK if packed.needs_gpu else _TASK

        def submit(task: bytes) -> Future[Any]:
            running.add(reference := remote.remote(packed.token, [payload], task))
            future = reference.future()
            future.add_done_callback(lambda _: running.discard(reference))
            return future

        try:
            yield submit
        finally:
            if left := list(running.copy()):
                for reference in left:
                    ray.cancel(reference)
                ray.wait(left, num_returns=len(left), timeout=GRACE, fetch_local=False)
