"""Finding and opening pyramids: OME-Zarr images and webknossos layers."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from xarray.indexes import PandasIndex, RangeIndex

from tilewise.coords.affine import moved_crs
from tilewise.coords.frame import SPATIAL_ATTRIBUTE, Frame
from tilewise.geometry.boxes import box_shape
from tilewise.storage.formats import journal
from tilewise.storage.formats.pyramids import extras, ome, webknossos
from tilewise.storage.formats.pyramids.levels import LABELS_MARK, Level, Multiscale, require_level
from tilewise.storage.formats.zarr import documents
from tilewise.storage.sources.lazy import lazy_variable
from tilewise.storage.sources.rearranged import Rearranged
from tilewise.storage.stores.location import Location

#: A longer axis gets a coordinate that is computed when asked for, since it could outweigh the job's whole budget.
_LONGEST_COORDINATE = 2**21


class _Range(RangeIndex):
    """xarray's own takes labels only with `method="nearest"`."""

    def sel(self, labels: dict[Any, Any], method: Any = None, tolerance: Any = None) -> Any:
        return PandasIndex(self.to_pandas_index(), self.dim).sel(labels, method, tolerance)


def find(location: Location) -> Multiscale | webknossos.Dataset | None:
    """The image or layer at `location`, or a dataset that has other than one layer."""
    journal.readable(location)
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
        shape, chunks = list(box_shape(cells)), list(array.chunks or ())
        levels.append({"shape": shape, "chunks": chunks, "scale": list(level.scale)})
    return {"layout": found.layout, "axes": list(found.names), "labels": found.labels, "levels": levels}


def dressed(pyramid: Multiscale, number: int) -> xr.DataArray:
    """One level, with coordinates at the centres of its cells."""
    require_level(pyramid.location, number, len(pyramid.levels))
    level, own = pyramid.levels[number], pyramid.extras
    stored, cells = level.open(complete=number < pyramid.complete)
    source = Rearranged.of(stored, range(len(cells)), cells)
    dims: list[Hashable] = [own.get("dims", {}).get(name, name) for name in pyramid.names]
    coords, long = extras.coordinates(own), {}
    axes = zip(pyramid.axes, dims, cells, level.scale, level.translation, strict=True)
    for axis, dim, span, scale, start in axes:
        if axis.kind in ("space", "time") and dim not in coords:
            sign = -1 if axis.name in own.get("flipped", ()) else 1
            attrs = own.get("axis_attrs", {}).get(dim, {}) | ({"units": axis.unit} if axis.unit else {})
            if span.stop - span.start > _LONGEST_COORDINATE:
                first, count = sign * (start + scale * span.start), span.stop - span.start
                long[dim] = (
                    _Range.linspace(first, first + sign * scale * (count - 1), count, dim=str(dim)),
                    attrs,
                )
                span = slice(span.start, span.start + 2)
            coords[dim] = xr.Variable([dim], sign * (start + scale * np.arange(span.start, span.stop)), attrs)
    spatial = tuple(dims[axis] for axis in pyramid.spatial)
    frame = Frame(dict(zip(dims, source.shape, strict=True)), coords, spatial)
    if frame.grid_mapping is not None and number:
        # The stored transform is that of level 0, which the coordinates of this level must not overrule.
        finest = Frame(frame.sizes, {n: v for n, v in coords.items() if n == frame.grid_mapping})
        plane = {dim: name for dim, name in zip(dims, pyramid.names, strict=True) if dim in spatial}
        ratios = zip(pyramid.names, level.scale, pyramid.levels[0].scale, strict=True)
        coords |= moved_crs(finest.renamed(plane), {name: (0, now / first) for name, now, first in ratios})
    attrs = extras.attributes(own, source.dtype)
    if pyramid.labels:
        attrs.update([LABELS_MARK])
    if not all(map(frame.direction, spatial)):
        attrs[SPATIAL_ATTRIBUTE] = " ".join(map(str, spatial))
    name = pyramid.location.name if pyramid.layout == webknossos.LAYOUT else own.get("name")
    variable = lazy_variable(source, dims, attrs)
    array = xr.DataArray(variable, {key: coords[key] for key in coords if key not in long}, name=name)
    for dim, (index, attrs) in long.items():
        array = array.assign_coords(xr.Coordinates.from_xindex(index))
        array[dim].attrs.update(attrs)
    array.encoding = variable.encoding | ({"grid_mapping": frame.grid_mapping} if frame.grid_mapping else {})
    return array


def announce(pyramid: Multiscale, new: Sequence[Level], arrays: Mapping[str, Any]) -> None:
    """List `new` levels, whose own documents are `arrays`. The list that readers go by changes last."""
    changed = dict(arrays)
    image = ome.read(pyramid.location)  # A webknossos layer often has an OME list as well.
    if image is not None and image.names == pyramid.names:
        listed = {level.location for level in image.levels}
        changed |= ome.with_levels(image, [level for level in new if level.location not in listed])
    documents.publish(pyramid.location, changed)
    if pyramid.layout == webknossos.LAYOUT:
        webknossos.update(pyramid.location.parent, lambda dataset: dataset.with_levels(pyramid, new))
