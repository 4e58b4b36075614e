"""What every job is made of: a plan, and stages of tasks for an executor."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from typing import Any, ParamSpec

from tilewise.engine.display import html_table, text_table
from tilewise.engine.options import Options
from tilewise.runtime.budget import format_size
from tilewise.runtime.progress import progress_bar

P = ParamSpec("P")


@dataclass(frozen=True, repr=False)
class Plan:
    """What a job would do. A figure is None where it cannot be known beforehand.

    Attributes:
        tasks: The number of tasks.
        bytes_read: Decoded bytes read from the source.
        bytes_written: Bytes of the result, before compression.
        memory: An upper bound on the job's own buffers and caches on one machine, besides a result in memory.
    """

    _title: str
    tasks: int | None
    bytes_read: int | None
    bytes_written: int | None
    memory: int | None
    _details: Mapping[str, object] = field(default_factory=dict)

    def _rows(self) -> dict[str, object]:
        sizes = {"read": self.bytes_read, "written": self.bytes_written, "memory": self.memory}
        return {
            **self._details,
            "tasks": "unknown" if self.tasks is None else f"{self.tasks:,}",
            **{name: "unknown" if size is None else format_size(size) for name, size in sizes.items()},
        }

    def __repr__(self) -> str:
        return text_table(f"Plan: {self._title}", self._rows())

    def _repr_html_(self) -> str:
        return html_table(f"Plan: {self._title}", self._rows())


@dataclass(frozen=True)
class Job:
    """A job that has been checked and planned, and has changed nothing yet."""

    plan: Plan
    run: Callable[[], Any]


@dataclass(frozen=True)
class Stage:
    """Tasks that may run in any order, each owning whole shards.

    `run(task)` calls `runtime.receipts.advance` as it goes, with `units` in all over the stage.
    """

    name: str
    tasks: Iterable[Any]
    run: Callable[[Any], Any]
    units: int | None
    unit: str
    #: How many tasks the budget holds at once; None for as many as there are workers.
    slots: int | None = None


def run_stages(
    stages: Sequence[Stage], options: Options, writing: AbstractContextManager[Any] | None = None
) -> None:
    """Run the stages in turn inside `writing`, which is entered only once they are known to pickle."""
    executor = options.executor
    functions = [executor.prepare(stage.run) for stage in stages]
    with writing or nullcontext():
        for stage, fn in zip(stages, functions, strict=True):
            with (
                progress_bar(options.progress, stage.name, stage.units, stage.unit) as bar,
                closing(
                    executor.map(fn, stage.tasks, slots=stage.slots, ordered=False, report=bar.update)
                ) as done,
            ):
                for _ in done:
                    pass


def job(prepare: Callable[P, Any]) -> Callable[P, Any]:
    """Turn a function that returns a `Job` into the public function that runs it."""

    @functools.wraps(prepare)
    def run(*args: P.args, **kwargs: P.kwargs) -> Any:
        return prepare(*args, **kwargs).run()

    run._prepare = prepare  # type: ignore[attr-defined]
    return run


def plan(job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """What `job(*args, **kwargs)` would do.

    It writes nothing, advances no iterator, and calls a model or function at most once.

    Args:
        job: `predict`, `downsample`, `pyramid` or `transform`.
        *args: The job's own arguments.
        **kwargs: The job's own keywords.
    """
    if not hasattr(job, "_prepare"):
        raise TypeError(
            f"plan takes tw.predict, tw.downsample, tw.pyramid or tw.transform, then its arguments; not {job!r}."
        )
    return job._prepare(*args, **kwargs).plan
