"""webknossos datasets: one properties file, and a Zarr array for each layer and mag.

Arrays are indexed from the dataset's origin, so a layer's bounding box tells which of their cells count.
"""

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewise.coords.axes.units import unit_name
from tilewise.geometry.boxes import Box, Shape, Tiling, shrink
from tilewise.storage.formats import journal
from tilewise.storage.formats.pyramids import extras
from tilewise.storage.formats.pyramids.levels import Level, Multiscale, PyramidAxis
from tilewise.storage.formats.zarr import documents
from tilewise.storage.stores.location import Location
from tilewise.storage.stores.locks import locked
from tilewise.storage.stores.remote import QUERY

LAYOUT = "webknossos"
PROPERTIES = "datasource-properties.json"
COLOR_DTYPES = ("uint8", "uint16", "uint32", "int8", "int16", "int32", "float32")
LAYER_NAME = re.compile(r"[A-Za-z0-9_$@-][A-Za-z0-9_$@.-]*")

_FORMATS = {"zarr3": 3, "zarr": 2}
_LARGEST_JSON_INTEGER = 2**53 - 1


def mag_name(mag: Sequence[int]) -> str:
    return str(mag[0]) if len(set(mag)) == 1 else "-".join(map(str, mag))


@dataclass(frozen=True)
class Dataset:
    location: Location
    properties: dict[str, Any]

    @classmethod
    def at(cls, location: Location) -> "Dataset | None":
        if (properties := location.get_json(PROPERTIES)) is None:
            return None
        if not isinstance(properties, dict) or not {"scale", "dataLayers"} <= set(properties):
            raise ValueError(f"{location / PROPERTIES} is damaged: it needs a scale and dataLayers.")
        return cls(location, properties)

    @classmethod
    def holding(cls, layer: Location) -> "Dataset | None":
        if (parent := documents.parent_of(layer)) is not None:
            with suppress(PermissionError):  # The user's rights may end at the store itself.
                dataset = cls.at(parent)
                return dataset if dataset is not None and layer.name in dataset.layers else None
        return None

    @property
    def layers(self) -> dict[str, Any]:
        return {layer["name"]: layer for layer in self.properties["dataLayers"]}

    @property
    def voxel(self) -> tuple[dict[str, float], str]:
        """The size of a voxel at mag 1 by axis, and its unit."""
        scale = self.properties["scale"]
        scale = {"factor": scale} if isinstance(scale, list) else scale
        factor, unit = scale["factor"], scale.get("unit", "nm")
        return dict(zip("xyz", map(float, factor), strict=True)), unit_name(unit, "space") or unit

    def mag_of(self, layer: Multiscale, level: Level) -> Shape:
        scale = dict(zip(layer.names, level.scale, strict=True))
        return tuple(round(scale.get(axis, size) / size) for axis, size in self.voxel[0].items())

    def next_location(self, layer: Multiscale, last: Level, step: Shape) -> Location:
        """Where the mag that is `step` coarser than `last` goes."""
        if any(factor & (factor - 1) for factor in step):
            raise ValueError(
                f"webknossos takes only factors that are powers of two, not {max(step, key=int.bit_count)}. "
                'Change factors, or use layout="ome-zarr".'
            )
        return layer.location / mag_name(self.mag_of(layer, last.coarser(last.location, step)))

    def layer(self, name: str) -> Multiscale:
        location, layer = self.location / name, self.layers[name]
        journal.readable(self.location)
        if layer.get("dataFormat") not in _FORMATS:
            raise ValueError(
                f"{location} is in the {layer.get('dataFormat')} format, and tilewise reads Zarr. "
                "Convert it with: webknossos copy-dataset --data-format zarr3"
            )
        try:
            if ".." in name.split("/"):
                raise ValueError("the name leaves the dataset")
            entries = sorted(layer["mags"], key=lambda entry: max(_mag(entry)))
            bounds = _bounds(layer, entries[0])
            if not all(0 < size < np.inf for size in self.voxel[0].values()):
                raise ValueError(f"the voxel size is {self.voxel[0]}")
            levels = tuple(self._level(location, entry, bounds) for entry in entries)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise ValueError(
                f"{self.location / PROPERTIES} does not describe layer {name!r}: {error!r}."
            ) from None
        kinds = dict.fromkeys("xyz", "space") | {"c": "channel", "t": "time"}
        units = dict.fromkeys("xyz", self.voxel[1])
        axes = tuple(PyramidAxis(axis, kinds.get(axis), units.get(axis)) for axis in bounds)
        own = _extras(location)
        labels = layer.get("category") == "segmentation"
        zarr_format = _FORMATS[layer["dataFormat"]]
        return Multiscale(LAYOUT, location, zarr_format, axes, levels, labels, own.get("method"), own)

    def _level(self, layer: Location, entry: Mapping[str, Any], bounds: Mapping[str, slice]) -> Level:
        mag = dict(zip("xyz", _mag(entry), strict=True))
        factors = [mag.get(axis, 1) for axis in bounds]
        location = self._resolve(entry["path"]) if entry.get("path") else _mag_folder(layer, _mag(entry))
        finest = Level(location, tuple(self.voxel[0].get(axis, 1.0) for axis in bounds), (0.0,) * len(bounds))
        return replace(finest.coarser(location, factors), cells=shrink(tuple(bounds.values()), factors))

    def _resolve(self, path: str) -> Location:
        if "://" in path or path.startswith("/"):
            elsewhere = Location.of(
                path, {name: value for name, value in self.location.options if name != QUERY}
            )
            if elsewhere.local and not self.location.local:
                raise ValueError(f"{path} is a local path in a remote dataset")
            return elsewhere
        location = self.location
        for part in posixpath.normpath(path).split("/"):
            location = location.parent if part == ".." else location / part
        return location

    def with_layer(self, layer: Mapping[str, Any]) -> "Dataset":
        """With `layer` added, or in the place of the one of its name."""
        layers = self.layers | {layer["name"]: layer}
        return replace(self, properties=self.properties | {"dataLayers": list(layers.values())})

    def with_levels(self, layer: Multiscale, levels: Sequence[Level]) -> "Dataset":
        entry = self.layers[layer.location.name]
        shared = {key: v for key, v in entry["mags"][0].items() if key in ("axisOrder", "channelIndex")}
        added = [self._entry(layer, level) | shared for level in levels]
        return self.with_layer(entry | {"mags": entry["mags"] + added})

    def _entry(self, layer: Multiscale, level: Level) -> dict[str, Any]:
        path = f"./{layer.location.name}/{level.location.name}"
        return {"mag": list(self.mag_of(layer, level)), "path": path}

    def with_new_layer(
        self, layer: Multiscale, cells: Box, dtype: np.dtype, largest: int | None
    ) -> "Dataset":
        """`layer` has the axes c, x, y, z, and holds `cells` at its first level. `largest` is the top id."""
        channels = cells[0].stop
        mag = self.mag_of(layer, layer.levels[0])
        starts = [s.start * f for s, f in zip(cells[1:], mag, strict=True)]
        sizes = [(s.stop - s.start) * f for s, f in zip(cells[1:], mag, strict=True)]
        element = f"{dtype.name.rstrip('0123456789')}{8 * dtype.itemsize * channels}"
        order = {"axisOrder": {name: number for number, name in enumerate(layer.names)}}
        entry = {
            "name": layer.location.name,
            "category": "segmentation" if layer.labels else "color",
            "boundingBox": {"topLeft": starts, **dict(zip(("width", "height", "depth"), sizes, strict=True))},
            "dataFormat": "zarr3" if layer.zarr_format == 3 else "zarr",
            "elementClass": {"float32": "float", "float64": "double"}.get(element, element),
            "numChannels": channels,
            "mags": [self._entry(layer, level) | order for level in layer.levels],
        }
        if largest is not None:
            wrapped = {"customJsonEncoding": "bigint", "value": str(largest)}
            entry["largestSegmentId"] = wrapped if largest > _LARGEST_JSON_INTEGER else largest
        return self.with_layer(entry)


def new_dataset(location: Location, voxel: Sequence[float], unit: str) -> Dataset:
    scale = {"factor": list(voxel), "unit": unit}
    name = {"name": location.name, "team": ""}
    return Dataset(location, {"id": name, "scale": scale, "dataLayers": [], "version": 1})


def update(location: Location, change: Callable[[Dataset], Dataset]) -> None:
    """Rewrite a dataset's properties from what they are now: other jobs may be adding other layers."""
    with locked(location / PROPERTIES, wait=True):
        dataset = Dataset.at(location)
        assert dataset is not None
        location.put(PROPERTIES, documents.encoded(change(dataset).properties))


def list_label(layer: Multiscale, cells: Box, dtype: np.dtype) -> None:
    """Add a stored label layer, which holds `cells`, to its dataset."""
    largest = _extras(layer.location).get("largest")
    if largest is None:  # The first release did not store it with the layer.
        array = layer.levels[0].open()[0]
        largest = max(int(array.read(box).max(initial=0)) for box in Tiling(cells, array.shard))
    update(layer.location.parent, lambda dataset: dataset.with_new_layer(layer, cells, dtype, largest))


def _extras(layer: Location) -> dict[str, Any]:
    return extras.read((documents.group_attributes(layer) or (0, {}))[1], layer)


def _mag_folder(layer: Location, mag: Shape) -> Location:
    """A mag that is the same on all axes may be called "2" or "2-2-2"."""
    short, long = mag_name(mag), "-".join(map(str, mag))
    return layer / (long if short != long and any((layer / long).exist(["zarr.json", ".zarray"])) else short)


def _mag(entry: Mapping[str, Any]) -> Shape:
    mag = entry["mag"] if "mag" in entry else entry["resolution"]
    return (mag,) * 3 if isinstance(mag, int) else tuple(mag)


def _bounds(layer: Mapping[str, Any], entry: Mapping[str, Any]) -> dict[str, slice]:
    """The layer's cells at mag 1, by axis, in the order of its arrays."""
    box, channel = layer["boundingBox"], entry.get("channelIndex", 0)
    spans = zip("xyz", box["topLeft"], (box["width"], box["height"], box["depth"]), strict=True)
    bounds = {axis: slice(start, start + size) for axis, start, size in spans}
    channels = layer.get("numChannels", 3 if layer.get("elementClass") == "uint24" else 1)
    bounds["c"] = slice(channel, channel + channels)
    order = dict(entry.get("axisOrder") or {"c": 0, "x": 1, "y": 2, "z": 3})
    for axis in layer.get("additionalAxes") or ():
        bounds[axis["name"]], order[axis["name"]] = slice(*axis["bounds"]), axis["index"]
    if "c" not in order and 0 not in order.values():
        order["c"] = 0
    return {axis: bounds[axis] for axis in sorted(order, key=order.__getitem__)}
