"""The keywords that every job shares."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, Literal, TypedDict, TypeVar

from tilewise.coords.fingerprint import fingerprint
from tilewise.coords.frame import Frame
from tilewise.coords.values.meaning import checked_colormap
from tilewise.kernels.reduce import METHODS
from tilewise.runtime.budget import DEFAULT_MEMORY, BudgetTooSmall, parse_memory
from tilewise.runtime.checks import one_of
from tilewise.runtime.executors import choose_executor
from tilewise.runtime.executors.base import Executor
from tilewise.storage.formats.zarr.layout import COMPRESSIONS
from tilewise.storage.outputs.base import Request
from tilewise.storage.stores.location import Location
from tilewise.storage.stores.remote import is_web

T = TypeVar("T")

LEAST_SHARD, _LARGEST_SHARD = 2**16, 2**24
#: The shared keywords that resuming compares.
_COMPARED = ("tag", "zarr_format", "compression", "chunks", "shards")
OF_ARRAYS = ("overviews", "colormap")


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
    scratch: Any
    progress: bool | None


class Shared(SharedButOut, total=False):
    out: Any


class OfArrays(TypedDict, total=False):
    """For the jobs whose result is an array."""

    overviews: str | None
    colormap: Mapping[int, Any] | None


class SharedByArrays(Shared, OfArrays, total=False):
    pass


class SharedByArraysButOut(SharedButOut, OfArrays, total=False):
    pass


@dataclass(frozen=True)
class Options:
    """The shared keywords, checked. It stays in the driver: it does not pickle."""

    executor: Executor
    #: The default size of a decoded shard.
    shard_bytes: int
    out: Location | None = None
    storage_options: Mapping[str, Any] | None = None
    #: As the user gave them. For `shards`, None is no shards.
    chunks: Any = None
    shards: Any = "auto"
    compression: str | None = "zstd"
    #: For a file, whose usual compression is not Zarr's: "default" unless the user named one.
    file_compression: str | None = "default"
    overviews: str | None = None
    colormap: dict[int, tuple[int, ...]] | None = None
    zarr_format: int = 3
    if_exists: str = "error"
    tag: str | None = None
    memory: int | None = None
    #: The folder that the user named; None for the default, and False for no copies.
    scratch: Location | Literal[False] | None = None
    progress: bool | None = None
    #: For a job that is one task of another. It is told the units of each stage's progress.
    report: Callable[[str, int], None] | None = None
    #: Such a job holds a file of fewer bytes than this in memory, and writes it once.
    in_memory_below: int | None = None
    #: Without this, it returns the name or names to open a stored result by, and not the result.
    reopens: bool = True

    @classmethod
    def of(cls, keywords: Mapping[str, Any], also: Sequence[str] = ()) -> "Options":
        """`also` are those of `OfArrays` that the job takes."""
        for name in keywords:
            if name not in (known := [*Shared.__annotations__, *also]):
                guess = "".join(f" Did you mean {close!r}?" for close in get_close_matches(name, known, 1))
                raise TypeError(f"Unexpected keyword argument {name!r}.{guess}")
        given = {"shards": "auto", **keywords, "memory": parse_memory(keywords.get("memory"))}
        if given.get("out") is not None:
            given["out"] = Location.of(given["out"], given.get("storage_options"))
        if given.get("scratch") is not None and given["scratch"] is not False:
            given["scratch"] = _scratch_folder(
                given["scratch"], given.get("out"), given.get("storage_options")
            )
        if given["shards"] is False or (given.get("zarr_format") == 2 and isinstance(given["shards"], str)):
            given["shards"] = None
        if given.get("zarr_format") == 2 and (shards := given["shards"]) is not None:
            raise ValueError(f"Zarr v2 has no shards. Leave out shards={shards!r}, or use zarr_format=3.")
        if given.get("compression") == "none":
            given["compression"] = None
        given["file_compression"] = given.get("compression", "default")
        if given.get("colormap") is not None:
            given["colormap"] = checked_colormap(given["colormap"])
        executor = choose_executor(given.pop("executor", "threads"), given.pop("workers", None))
        # A power of two near a 32nd of the budget leaves room for several tasks and their writes.
        shard_bytes = 2 ** ((given["memory"] or DEFAULT_MEMORY) // 48).bit_length()
        return cls(executor, min(max(shard_bytes, LEAST_SHARD), _LARGEST_SHARD), **given)

    def __post_init__(self) -> None:
        one_of("zarr_format", self.zarr_format, (2, 3))
        one_of("compression", self.compression, COMPRESSIONS)
        one_of("overviews", self.overviews, (*METHODS, None))
        if self.overviews is not None and self.out is None:
            raise ValueError('overviews are stored with the result, so it needs an out, such as "map.tif".')
        one_of("if_exists", self.if_exists, ("error", "resume", "replace"))
        if isinstance(self.shards, str):
            one_of("shards", self.shards, ("auto",))
        if isinstance(self.chunks, str) and self.out is not None:
            one_of("chunks", self.chunks, ("auto",))
        if not isinstance(self.tag, str | None):
            raise TypeError(f"tag must be a string, not {self.tag!r}.")

    @property
    def budget(self) -> int:
        return self.memory or DEFAULT_MEMORY

    def request(
        self, job: str, own: Mapping[str, Any], frame: Frame, sources: Iterable[Location] = ()
    ) -> Request:
        """For the job's output. Resuming compares `own`, the layout, and the coordinates and CRS of `frame`."""
        shared = {name: getattr(self, name) for name in _COMPARED}
        shared |= {name: getattr(self, name) for name in OF_ARRAYS if getattr(self, name) is not None}
        place = {} if self.out is None else fingerprint(frame)
        return Request(self.if_exists, {"job": job, **own, **shared}, place, self.shard_bytes, sources)

    def slots(self, each: int, reserved: int = 0) -> tuple[int, int]:
        """How many tasks of `each` bytes fit the budget beside `reserved`: on one machine, and on all together."""
        fit = (self.budget - reserved) // max(each, 1)
        here = min(max(fit, 1), self.executor.per_machine)
        return here, self.executor.workers * here // self.executor.per_machine

    def fitting(self, plan: Callable[["Options"], T]) -> T:
        """`plan(self)`, with smaller default shards if only those fit the budget."""
        try:
            return plan(self)
        except BudgetTooSmall:
            if self.out is None or self.shard_bytes <= LEAST_SHARD:
                raise
        return replace(self, shard_bytes=self.shard_bytes // 2).fitting(plan)


def _scratch_folder(path: Any, out: Location | None, storage_options: Mapping[str, Any] | None) -> Location:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"scratch must be a folder, an s3:// URL or False, not {path!r}.")
    folder = Location.of(path, storage_options)
    if is_web(folder.url) or (folder.local and folder.local.is_file()):
        raise ValueError(
            f"scratch={folder} is not a folder that can be written to. Give a local one, or s3://."
        )
    if out is not None and f"{folder.url}/".startswith(f"{out.url}/"):
        raise ValueError(
            f"scratch={folder} lies inside out={out}. Choose a folder outside it, or leave scratch out."
        )
    return folder
