"""Windows over several scenes, numbered as one set."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from tilewise.engine.inputs import Input, take_input
from tilewise.geometry.cover import Owners
from tilewise.jobs.windows.layout.placement import Placement
from tilewise.storage import listing
from tilewise.storage.stores.location import Location
from tilewise.views.parts import open_parts

#: One scene's array or `Dataset`, or its members by name.
Taken = Input | dict[Hashable, Input]


@dataclass(frozen=True, eq=False)
class Scene:
    data: Input
    placement: Placement
    #: Its file, or that of its first member that has one.
    path: str | None = None

    @property
    def title(self) -> str:
        return title_of(self.placement.scene, self.path)


def title_of(number: int, path: str | None) -> str:
    return f"Scene {number}" + (f", {path}" if path else "")


@contextmanager
def naming(title: str | None) -> Iterator[None]:
    """Say which of several scenes an error is about."""
    try:
        yield
    except Exception as error:
        if title is None:
            raise
        if type(error) not in (ValueError, TypeError, OSError, FileNotFoundError):
            error.add_note(f"Raised for: {title}.")
            raise
        raise type(error)(f"{title}: {error}") from error


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _has_members(scene: Any) -> bool:
    return isinstance(scene, Mapping) and not isinstance(scene, xr.Dataset)


def take_scenes(data: Any) -> tuple[list[Any], list[tuple[Taken, str | None]]]:
    """The scenes of `data`, which may be one, as they were given; and each one's input and path."""
    many = listing.is_many(data)
    items = listing.listed(data) if many else [data]
    values = [value for item in items for value in (item.values() if _has_members(item) else [item])]
    paths = list({os.fspath(value): None for value in values if _is_path(value)}) if many else []
    opened = dict(zip(paths, open_parts(paths) if paths else [], strict=True))

    def taken(value: Any) -> Input:
        if (part := opened.get(os.fspath(value)) if _is_path(value) else None) is None:
            return take_input(value)
        return Input({part.name: part.variable}, part.frame, labelled=True)

    scenes = []
    for number, item in enumerate(items):
        own = list(item.values()) if _has_members(item) else [item]
        path = next(filter(None, map(_path_of, own)), None)
        with naming(title_of(number, path) if many else None):
            members = (
                {name: taken(value) for name, value in item.items()} if _has_members(item) else taken(item)
            )
        scenes.append((members, path))
    return items, scenes


def _path_of(value: Any) -> str | None:
    """Only a name for it: the encoding outlives any arithmetic."""
    if _is_path(value):
        return Location.of(value).url
    source = (
        getattr(value, "encoding", {}).get("source") if isinstance(value, xr.DataArray | xr.Dataset) else None
    )
    return source if isinstance(source, str) else None


def require_alike(titles: Sequence[str], inputs: Sequence[Input], free: Sequence[Hashable]) -> None:
    """Refuse scenes that differ in their members, their dtypes, or their dimensions other than the `free` ones."""

    def described(data: Input) -> dict[str, Any]:
        found: dict[str, Any] = {
            "the members": sorted(map(str, data.variables)) if data.several else "of one array"
        }
        for name, variable in data.variables.items():
            own, sizes = (
                f" of {name!r}" if data.several else "",
                zip(variable.dims, variable.source.shape, strict=True),
            )
            found[f"the dtype{own}"] = str(variable.source.dtype)
            found[f"the dimensions{own}"] = [(dim, "any" if dim in free else n) for dim, n in sizes]
        return found

    usual = described(inputs[0])
    for title, data in zip(titles, inputs, strict=True):
        for what, value in described(data).items():
            if value != usual[what]:
                value, other = (dict(v) if what.startswith("the dim") else v for v in (value, usual[what]))
                raise ValueError(
                    f"{title} has {what} {value}, but {titles[0]} has {other}. Leave it out, or convert it to agree."
                )


@dataclass(frozen=True, eq=False)
class Scenes:
    """The scenes' windows, one scene after another.

    Attributes:
        listed: The scene and the origin of each window, if they are others: random crops, or a choice in any order.
    """

    scenes: Sequence[Scene]
    listed: tuple[np.ndarray, np.ndarray] | None = None

    @cached_property
    def _firsts(self) -> np.ndarray:
        return np.cumsum([0, *(len(scene.placement) for scene in self.scenes)])

    def __len__(self) -> int:
        return int(self._firsts[-1]) if self.listed is None else len(self.listed[0])

    @property
    def is_plain(self) -> bool:
        """Whether one placement says it all."""
        return len(self.scenes) == 1 and self.listed is None

    def scene_numbers(self, index: np.ndarray) -> np.ndarray:
        """Of these windows' scenes."""
        return (
            np.searchsorted(self._firsts, index, "right") - 1
            if self.listed is None
            else self.listed[0][index]
        )

    def _by_placement(self, index: np.ndarray) -> Iterator[tuple[Placement, np.ndarray, np.ndarray]]:
        """For each scene of these windows: its placement, their places in `index`, and their numbers there."""
        for number, rows in grouped(self.scene_numbers(index)):
            yield self.scenes[number].placement, rows, index[rows] - self._firsts[number]

    def origins(self, index: np.ndarray) -> np.ndarray:
        if self.listed is not None:
            return self.listed[1][index]
        origins = np.empty((len(index), len(self.scenes[0].placement.dims)), np.int64)
        for placement, rows, own in self._by_placement(index):
            origins[rows] = placement.origins(own)
        return origins

    def owned(self, index: np.ndarray) -> np.ndarray:
        first = self.scenes[0].placement
        if self.listed is not None:
            return first.owned_by(self._owners, index, self.origins(index))
        owned = np.empty((len(index), *first.spans), bool)
        for placement, rows, own in self._by_placement(index):
            owned[rows] = placement.owned(own)
        return owned

    @cached_property
    def _owners(self) -> Owners:
        assert self.listed is not None
        numbers, origins = self.listed
        lengths = np.array([scene.placement.lengths for scene in self.scenes])[numbers]
        highs = np.minimum(origins + self.scenes[0].placement.size, lengths)
        return Owners(
            np.column_stack([numbers, np.maximum(origins, 0)]), np.column_stack([numbers + 1, highs])
        )

    def label_batch(self, data: Any, index: np.ndarray) -> Any:
        """A coordinate that differs between scenes, such as the CRS, lies along `window`."""
        numbers, origins, parts, order = self.scene_numbers(index), self.origins(index), [], []
        for number, rows in grouped(numbers):
            own = (
                {name: cells[rows] for name, cells in data.items()} if isinstance(data, dict) else data[rows]
            )
            parts.append(self.scenes[number].placement.label_batch(own, index[rows], origins[rows]))
            order.append(rows)
        how: Any = {
            "coords": "different",
            "compat": "identical",
            "join": "override",
            "combine_attrs": "drop_conflicts",
        }
        joined = xr.concat(parts, "window", **how).isel(window=np.argsort(np.concatenate(order)))
        return joined.assign_coords(scene=("window", numbers))

    def chosen(self, index: np.ndarray) -> "Scenes":
        """These windows, in this order."""
        numbers, origins = self.scene_numbers(index), self.origins(index)
        if self.is_plain and (only := self.scenes[0]).placement.scattered is not None:
            return Scenes([replace(only, placement=only.placement.chosen(index))])
        rows, placements = dict(grouped(numbers)), []
        for number, scene in enumerate(self.scenes):
            own = rows.get(number, np.empty(0, np.int64))
            if self.listed is None:
                placements.append(scene.placement.chosen(np.unique(index[own]) - self._firsts[number]))
            else:
                placements.append(replace(scene.placement, kept=None, scattered=origins[own]))
        scenes = [replace(scene, placement=p) for scene, p in zip(self.scenes, placements, strict=True)]
        in_order = (np.diff(index) > 0).all() if self.listed is None else (np.diff(numbers) >= 0).all()
        return Scenes(scenes, None if in_order else (numbers, origins))


def grouped(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each number that occurs, in rising order, with its places."""
    order = np.argsort(numbers, kind="stable")
    ends = [*(np.flatnonzero(np.diff(numbers[order])) + 1).tolist(), len(order)] if len(order) else []
    return (
        (int(numbers[order[start]]), order[start:stop]) for start, stop in zip([0, *ends], ends, strict=False)
    )
