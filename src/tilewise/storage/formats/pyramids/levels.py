"""A stored pyramid, whatever its layout."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import zarr

from tilewise.geometry.boxes import Box, Shape, whole
from tilewise.storage.sources.zarr import ZarrArray
from tilewise.storage.stores.location import Location
from tilewise.storage.stores.zarr import LocationStore

#: The attribute, and its value, of an opened level that holds labels.
LABELS_MARK = ("category", "segmentation")
#: The usual axes, in the order that OME-Zarr wants them.
KINDS = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}


class NoSuchLevel(ValueError):
    pass


def require_level(where: object, level: int, count: int) -> None:
    if level >= count:
        has = "is not a pyramid" if count == 1 else f"has levels 0 to {count - 1}"
        raise NoSuchLevel(f"{where} {has}, so there is no level={level}.")


@dataclass(frozen=True)
class PyramidAxis:
    name: str
    #: "space", "time" or "channel"; other writers may have more.
    kind: str | None
    unit: str | None = None


@dataclass(frozen=True)
class Level:
    """Along each axis, index `i` of the array is centred at `translation + i * scale`.

    Attributes:
        cells: The part of the array that counts, if not all of it. It may reach past the array's end.
    """

    location: Location
    scale: tuple[float, ...]
    translation: tuple[float, ...]
    cells: Box | None = None

    def coarser(self, location: Location, step: Sequence[int]) -> "Level":
        scale = tuple(s * f for s, f in zip(self.scale, step, strict=True))
        centres = zip(self.translation, self.scale, step, strict=True)
        return Level(location, scale, tuple(t + s * (f - 1) / 2 for t, s, f in centres))

    def open(self, complete: bool = False) -> tuple[ZarrArray, Box]:
        """The array, and its part that counts."""
        try:
            stored = zarr.open_array(LocationStore(self.location), mode="r")
        except (FileNotFoundError, zarr.errors.NodeTypeValidationError):
            raise FileNotFoundError(
                f"The pyramid lists {self.location}, but there is no Zarr array there."
            ) from None
        if stored.ndim != len(self.scale):
            raise ValueError(
                f"{self.location} has the shape {stored.shape}, but its pyramid has {len(self.scale)} axes."
            )
        return ZarrArray(self.location, stored, complete=complete), self.cells or whole(stored.shape)


@dataclass(frozen=True)
class Multiscale:
    """An OME-Zarr image or a webknossos layer.

    Attributes:
        layout: "ome-zarr" or "webknossos".
        levels: The finest first.
        labels: Whether the values are ids.
        method: How the levels were made, if tilewise made them.
        extras: What `storage.extras` keeps of the source's labels.
        complete: How many levels are known to have every shard stored.
    """

    layout: str
    location: Location
    zarr_format: int
    axes: tuple[PyramidAxis, ...]
    levels: tuple[Level, ...]
    labels: bool = False
    method: str | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    complete: int = 0

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes)

    @property
    def spatial(self) -> list[int]:
        return [number for number, axis in enumerate(self.axes) if axis.kind == "space"]

    @property
    def steps(self) -> list[Shape]:
        """The factors between levels. Some writers give the ratio of shapes as a scale, such as 2.004."""
        pairs = zip(self.levels, self.levels[1:], strict=False)
        return [tuple(round(c / f) for f, c in zip(a.scale, b.scale, strict=True)) for a, b in pairs]
