"""Predicting many scenes with one model, one budget and one progress bar. Each scene is a task."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xarray as xr

from tilewise.engine.options import OF_ARRAYS, Options
from tilewise.engine.plans import Job, Plan
from tilewise.engine.results import earlier_settings
from tilewise.engine.stages import Stage, run_stages
from tilewise.jobs.batches.batch import Batch
from tilewise.jobs.windows.api import Windows
from tilewise.jobs.windows.layout.scenes import Scene, Scenes, naming
from tilewise.jobs.windows.reading.feeding import Model
from tilewise.models.runner import Outputs
from tilewise.runtime.budget import BudgetTooSmall
from tilewise.runtime.forks import PerProcess
from tilewise.runtime.receipts import reporter
from tilewise.storage import listing, opening
from tilewise.storage.formats.known import file_format
from tilewise.storage.formats.rasters import geotiff
from tilewise.storage.outputs.base import refuse_overlaps
from tilewise.storage.outputs.memory import MemoryOutput
from tilewise.storage.sources.base import locations_of
from tilewise.storage.stores.location import Location
from tilewise.views.base import dressed, sources_of
from tilewise.views.parts import open_parts

FIELD = re.compile(r"\{(name|index)(?::(0\d+)d?)?\}")
#: On threads, one scene has the model while the next is read and the last is written.
_MOST_ON_THREADS = 3
#: Makes one scene's job, given its number, its windows, the model, the options, and the outputs' signature or None.
#: It returns that signature too.
OneScene = Callable[[int, Windows, Model, Options, Any], tuple[Job, Any]]


def _filled(template: str, **values: str) -> str:
    return FIELD.sub(lambda found: values[found[1]].zfill(int(found[2] or 0)), template)


def outs_of(template: Any, scenes: Sequence[Scene], storage_options: Any) -> list[Location]:
    """Each scene's output. They must differ, and be no input."""
    text = template.url if isinstance(template, Location) else str(template)
    outs: dict[str, tuple[Location, Scene]] = {}
    for number, scene in enumerate(scenes):
        if scene.path is None and "{name" in text:
            raise ValueError(f"{scene.title} has no file to be named after. Use {{index}} in out={text!r}.")
        out = Location.of(_filled(text, name=listing.stem(scene.path), index=str(number)), storage_options)
        # Some file systems take upper and lower case for the same.
        other = outs.setdefault(out.url.casefold(), (out, scene))[1]
        if other is not scene:
            raise ValueError(
                f"{other.title} and {scene.title} would both be written to {out}. Put {{name}} or {{index}} in out, "
                'as in "maps/{index}_{name}.tif".'
            )
    found = [out for out, _ in outs.values()]
    refuse_overlaps(
        found, locations_of(sources_of(v for scene in scenes for v in scene.data.variables.values()))
    )
    return found


@dataclass
class _Turns:
    lock: Any = field(default_factory=threading.Lock)
    users: int = 0
    readiness: ExitStack = field(default_factory=ExitStack)


class _Shared(Model):
    """For several threads: one calls it at a time, and it stays ready until the last is done."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.runner, model.prepare)
        self._turns = PerProcess(_Turns)

    @contextmanager
    def ready(self) -> Iterator[None]:
        turns = self._turns.get()
        with turns.lock:
            if not turns.users:
                turns.readiness.enter_context(self.runner.ready())
            turns.users += 1
        try:
            yield
        finally:
            with turns.lock:
                turns.users -= 1
                if not turns.users:
                    turns.readiness.close()

    def start(self, batch: Batch) -> Callable[[], Outputs]:
        with self._turns.get().lock:
            wait = super().start(batch)
            if self.runner.ahead:  # Its outputs are arrays of their own already.
                return wait
            outputs = {key: values.copy() for key, values in wait().items()}
        return lambda: outputs


@dataclass(frozen=True)
class _Predicting:
    """Runs one scene. Its value is a result in memory, or whatever tells that it is stored."""

    one: OneScene
    windows: Windows
    model: Model
    keywords: Mapping[str, Any]
    outs: Sequence[Location | None]
    signature: Any

    def job(self, number: int, report: Any = None) -> tuple[Job, Any]:
        scene, options = (
            self.windows._scenes.scenes[number],
            Options.of({**self.keywords, "out": self.outs[number]}, OF_ARRAYS),
        )
        held = options.budget // 8 if options.executor.shares_memory else None
        options = replace(options, report=report, in_memory_below=held, reopens=False)
        return self.one(
            number, self.windows._having(Scenes([scene]), _many=False), self.model, options, self.signature
        )

    def __call__(self, number: int) -> Any:
        scene, advance = self.windows._scenes.scenes[number], reporter()
        left = len(scene.placement)

        def report(stage: str, units: int) -> None:
            """Windows that are computed twice count once."""
            nonlocal left
            units = min(units, left) if stage == "predict" else 0
            left -= units
            advance(units)

        with naming(scene.title):
            result = self.job(number, report)[0].run()
        advance(left)
        return result


def archive_job(
    one: OneScene, windows: Windows, model: Model, shared: Mapping[str, Any], options: Options
) -> Job:
    scenes, executor = windows._scenes.scenes, options.executor
    outs: Sequence[Location | None] = [None] * len(scenes)
    if options.out is not None:
        outs = outs_of(shared["out"], scenes, options.storage_options)
    earlier = [earlier_settings(replace(options, out=out)) or {} for out in outs]
    signature = next((found["model output"] for found in earlier if "model output" in found), None)
    # Too few scenes for a cluster run one after another, each on all of it.
    spread = not executor.shares_memory and len(scenes) < executor.workers
    most = 1 if spread else executor.per_machine
    if executor.shares_memory:
        most = min(most, _MOST_ON_THREADS)
    largest, model = max(range(len(scenes)), key=lambda number: len(scenes[number].placement)), _Shared(model)
    for together in range(min(most, len(scenes)), 0, -1):
        keywords = {
            **shared,
            "progress": False,
            "memory": options.budget // together if together > 1 else options.memory,
        }
        if not spread:
            keywords |= {
                "executor": "threads",
                "workers": max(executor.workers // together, 1) if executor.shares_memory else 1,
            }
        run = _Predicting(one, windows, model, keywords, outs, signature)
        try:
            with naming(scenes[largest].title):
                example, signature = run.job(largest)
            # A scene that fills its share would be cut into narrow tasks, whose borders cost the model's time.
            if together == 1 or not executor.shares_memory or _has_room(example, options.budget // together):
                break
        except BudgetTooSmall:
            if together == 1:
                raise
    results: list[Any] = []
    stage = Stage(
        "predict",
        range(len(scenes)),
        replace(run, signature=signature),
        len(scenes),
        len(windows),
        "windows",
        options.budget // together,
    )
    stage = replace(stage, ordered=options.out is None, collect=results.extend)

    def run_all() -> list[Any]:
        outer = Options.of({"workers": 1, "progress": options.progress}) if spread else options
        with model.ready() if executor.shares_memory else nullcontext():
            run_stages([stage], outer, MemoryOutput({}))
        return results if options.out is None else _opened(outs, results[0])

    def plan() -> Plan:
        each, done = example.plan(), sum(bool(found) for found in earlier)
        rows: dict[str, object] = {
            "scenes": f"{len(scenes):,}, {together} at a time",
            "windows": f"{len(windows):,}",
        }
        rows |= {"begun or finished": f"{done:,}"} if done else {}
        rows |= {
            f"{name}, of scene {largest}": row for name, row in each._details.items() if name != "windows"
        }
        read = sum(source.nbytes for source in windows._sources())
        return Plan("predict", len(scenes), read, None, (each.memory or 0) * together, rows)

    return Job(plan, run_all)


def _has_room(scene: Job, share: int) -> bool:
    return (scene.plan().memory or 0) <= 0.8 * share


def _opened(outs: Sequence[Any], variable: str | list[str]) -> list[xr.DataArray | xr.Dataset]:
    if isinstance(variable, str) and file_format(outs[0]) is geotiff:
        return [
            dressed(part.variable, part.frame, part.name)
            for part in open_parts([Path(out.url) for out in outs])
        ]
    return [opening.open(out, variable) for out in outs]
