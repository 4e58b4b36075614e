"""The keywords that every job shares."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, TypedDict, TypeVar

from tilewise.runtime.budget import DEFAULT_MEMORY, BudgetTooSmall, parse_memory
from tilewise.runtime.executors import choose_executor
from tilewise.runtime.executors.base import Executor
from tilewise.storage.formats.zarr.layout import COMPRESSIONS
from tilewise.storage.outputs.base import Request
from tilewise.storage.stores.location import Location

T = TypeVar("T")

_LEAST_SHARD, _LARGEST_SHARD = 2**16, 2**24


class SharedButOut(TypedDict, total=False):
    """For the jobs that take `out` by position."""

    storage_options: Mapping[str, Any] | None
    chunks: Any
    shards: Any
    compression: str | None
    zarr_format: int
    if_exists: str
    tag: str | None
    executor: Any
    workers: int | None
    memory: int | str | None
    progress: bool | None


class Shared(SharedButOut, total=False):
    out: Any


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if not isinstance(value, str | int | None) or value not in choices:
        raise ValueError(f"{name}={value!r} is unknown. Use one of {', '.join(map(repr, choices))}.")
    return value


@dataclass(frozen=True)
class Options:
    """The shared keywords, checked. It stays in the driver: it does not pickle."""

    out: Location | None
    storage_options: Mapping[str, Any] | None
    #: As the user gave them. None is the default for `chunks`; "auto" is for `shards`, where None is no shards.
    chunks: Any
    shards: Any
    compression: str | None
    zarr_format: int
    if_exists: str
    tag: str | None
    executor: Executor
    memory: int | None
    progress: bool | None
    #: The default size of a decoded shard.
    shard_bytes: int

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        known = Shared.__annotations__
        if unknown := [name for name in given if name not in known]:
            name = unknown[0]
            guess = "".join(f" Did you mean {close!r}?" for close in get_close_matches(name, known, 1))
            raise TypeError(f"Unexpected keyword argument {name!r}.{guess}")
        out, storage_options = given.get("out"), given.get("storage_options")
        zarr_format = one_of("zarr_format", given.get("zarr_format", 3), (2, 3))
        shards = given.get("shards", "auto")
        shards = None if shards is False or (zarr_format == 2 and isinstance(shards, str)) else shards
        if isinstance(shards, str):
            one_of("shards", shards, ("auto",))
        if isinstance(given.get("chunks"), str) and out is not None:
            one_of("chunks", given["chunks"], ("auto",))
        if zarr_format == 2 and shards is not None:
            raise ValueError(f"Zarr v2 has no shards. Leave out shards={shards!r}, or use zarr_format=3.")
        if not isinstance(tag := given.get("tag"), str | None):
            raise TypeError(f"tag must be a string, not {tag!r}.")
        compression, memory = given.get("compression", "zstd"), parse_memory(given.get("memory"))
        # A power of two near a 32nd of the budget leaves room for several tasks and their writes.
        shard_bytes = 2 ** ((memory or DEFAULT_MEMORY) // 48).bit_length()
        return cls(
            None if out is None else Location.of(out, storage_options),
            storage_options,
            given.get("chunks"),
            shards,
            one_of("compression", None if compression == "none" else compression, COMPRESSIONS),
            zarr_format,
            one_of("if_exists", given.get("if_exists", "error"), ("error", "resume", "replace")),
            tag,
            choose_executor(given.get("executor", "threads"), given.get("workers")),
            memory,
            given.get("progress"),
            min(max(shard_bytes, _LEAST_SHARD), _LARGEST_SHARD),
        )

    def request(self, job: str, own: Mapping[str, Any], sources: Iterable[Location] = ()) -> Request:
        """For the job's output. Resuming compares `own` and the layout; budgets and executors may change."""
        shared = {
            name: getattr(self, name) for name in ("tag", "zarr_format", "compression", "chunks", "shards")
        }
        return Request(self.if_exists, {"job": job, **own, **shared}, self.shard_bytes, sources)

    def slots(self, each: int, reserved: int = 0) -> tuple[int, int]:
        """How many tasks of `each` bytes fit the budget beside `reserved`: on one machine, and on all together."""
        fit = ((self.memory or DEFAULT_MEMORY) - reserved) // max(each, 1)
        here = min(max(fit, 1), self.executor.per_machine)
        return here, self.executor.workers * here // self.executor.per_machine

    def fitting(self, plan: Callable[["Options"], T]) -> T:
        """`plan(self)`, with smaller default shards if only those fit the budget."""
        try:
            return plan(self)
        except BudgetTooSmall:
            if self.out is None or self.shard_bytes <= _LEAST_SHARD:
                raise
        return replace(self, shard_bytes=self.shard_bytes // 2).fitting(plan)
