"""Finding and opening pyramids: OME-Zarr images and webknossos layers."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from tilewise.coords.affine import moved_crs
from tilewise.coords.frame import SPATIAL_ATTRIBUTE, Frame
from tilewise.geometry.boxes import box_shape
from tilewise.storage.formats import journal
from tilewise.storage.formats.pyramids import extras, ome, webknossos
from tilewise.storage.formats.pyramids.levels import LABELS_MARK, Multiscale
from tilewise.storage.sources.lazy import lazy_variable
from tilewise.storage.stores.location import Location


def find(location: Location) -> Multiscale | webknossos.Dataset | None:
    """The image or layer at `location`, or a dataset that has other than one layer."""
    if journal.inspect(location)[0] == "unfinished":
        journal.refuse_unfinished(location)
    if (dataset := webknossos.Dataset.at(location)) is not None:
        return dataset.layer(*dataset.layers) if len(dataset.layers) == 1 else dataset
    # A layer has OME metadata too, but without its bounding box.
    if (dataset := webknossos.Dataset.holding(location)) is not None:
        return dataset.layer(location.name)
    return ome.read(location)


def existing(location: Location, any_layer: bool = False) -> Multiscale | None:
    """The pyramid that a job is to add to. With `any_layer`, a dataset's first layer stands for it."""
    if not isinstance(found := find(location), webknossos.Dataset):
        return found
    if any_layer and found.layers:
        return found.layer(next(iter(found.layers)))
    raise ValueError(f"{location} has the layers {list(found.layers)}. Add one's name to the path.")


def all_levels(location: Location) -> list[xr.DataArray]:
    pyramid = existing(location)
    assert pyramid is not None
    return [dressed(pyramid, number) for number in range(len(pyramid.levels))]


def open_level(location: Location, level: int) -> Any:
    """A lazy `DataArray`, a mapping of them for a dataset of several layers, or None if this is no pyramid."""
    found = find(location)
    if isinstance(found, webknossos.Dataset):
        return _Layers(found, level)
    return found and dressed(found, level)


class _Layers(Mapping[str, xr.DataArray]):
    """Opens a layer when asked for it, since the others may lack that level or be in another format."""

    def __init__(self, dataset: webknossos.Dataset, level: int) -> None:
        self._dataset, self._level = dataset, level

    def __getitem__(self, name: str) -> xr.DataArray:
        return dressed(self._dataset.layer(name), self._level)

    def __iter__(self) -> Iterator[str]:
        return iter(self._dataset.layers)

    def __len__(self) -> int:
        return len(self._dataset.layers)


def describe(location: Location) -> dict[str, Any] | None:
    """The layout, and each level's shape, chunks and scale. A dataset of several layers lists them instead."""
    found = find(location)
    if isinstance(found, webknossos.Dataset):
        return {"layout": webknossos.LAYOUT, "layers": list(found.layers), "levels": []}
    if found is None:
        return None
    levels = []
    for level in found.levels:
        array, cells = level.open()
        levels.append(
            {"shape": list(box_shape(cells)), "chunks": list(array.chunks or ()), "scale": list(level.scale)}
        )
    return {"layout": found.layout, "axes": list(found.names), "labels": found.labels, "levels": levels}


def dressed(pyramid: Multiscale, number: int) -> xr.DataArray:
    """One level, with coordinates at the centres of its cells."""
    if number >= len(pyramid.levels):
        raise ValueError(
            f"{pyramid.location} has no level={number}. Its levels are 0 to {len(pyramid.levels) - 1}."
        )
    level, own = pyramid.levels[number], pyramid.extras
    source, cells = level.source(complete=number < pyramid.complete)
    dims: list[Hashable] = [own.get("dims", {}).get(name, name) for name in pyramid.names]
    coords = extras.coordinates(own)
    for axis, dim, span, scale, start in zip(
        pyramid.axes, dims, cells, level.scale, level.translation, strict=True
    ):
        if axis.kind in ("space", "time") and dim not in coords:
            sign = -1 if axis.name in own.get("flipped", ()) else 1
            attrs = own.get("axis_attrs", {}).get(dim, {}) | ({"units": axis.unit} if axis.unit else {})
            coords[dim] = xr.Variable([dim], sign * (start + scale * np.arange(span.start, span.stop)), attrs)
    spatial = tuple(dims[axis] for axis in pyramid.spatial)
    frame = Frame(dict(zip(dims, source.shape, strict=True)), coords, spatial)
    if frame.grid_mapping is not None and number:
        # The stored transform is that of level 0, which the coordinates of this level must not overrule.
        finest = Frame(frame.sizes, {n: v for n, v in coords.items() if n == frame.grid_mapping})
        plane = {dim: name for dim, name in zip(dims, pyramid.names, strict=True) if dim in spatial}
        ratios = zip(pyramid.names, level.scale, pyramid.levels[0].scale, strict=True)
        coords |= moved_crs(finest.renamed(plane), {name: (0, now / first) for name, now, first in ratios})
    attrs = extras.attributes(own, source.dtype) | dict([LABELS_MARK] * pyramid.labels)
    if not all(map(frame.direction, spatial)):
        attrs[SPATIAL_ATTRIBUTE] = " ".join(map(str, spatial))
    name = pyramid.location.name if pyramid.layout == webknossos.LAYOUT else own.get("name")
    variable = lazy_variable(source, dims, attrs)
    array = xr.DataArray(variable, coords, name=name)
    array.encoding = variable.encoding | ({"grid_mapping": frame.grid_mapping} if frame.grid_mapping else {})
    return array
