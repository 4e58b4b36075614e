"""`tw.orient`."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import xarray as xr

from tilewise.coords.axes import orientation
from tilewise.coords.frame import Frame
from tilewise.storage.sources.picked import Picked
from tilewise.storage.variables import Variable
from tilewise.views.parts import Part


def swapped(part: Part, turn: np.ndarray, directions: xr.Variable) -> Part:
    """The same voxels, described along other axes.

    Args:
        turn: Has one 1 or -1 in each row and column, and turns its x, y and z into the new ones.
        directions: The new coordinate `orientation`.
    """
    frame = part.frame
    axes = {direction: dim for dim in frame.dims if (direction := frame.direction(dim))}
    old = [axes.get(letter, letter.lower()) for letter in "XYZ"]
    rows = np.abs(turn).argmax(axis=0).tolist()
    names = {name: old[row] for name, row in zip(old, rows, strict=True)}
    coords = dict(frame.coords) | {orientation.NAME: directions}
    for column, name in enumerate(old):
        if name in coords:
            values = coords[name].values * turn[rows[column], column] + 0.0
            attrs = {key: value for key, value in coords[name].attrs.items() if key != "axis"}
            coords[name] = xr.Variable(coords[name].dims, values, attrs)
    renamed = {
        names.get(name, name): xr.Variable([names.get(d, d) for d in v.dims], v.data, v.attrs, v.encoding)
        for name, v in coords.items()
    }
    sizes = {names.get(dim, dim): n for dim, n in frame.sizes.items()}
    order = [dim for dim in frame.dims if dim in sizes] if set(sizes) == set(frame.dims) else list(sizes)

    def moved(variable: Variable) -> Variable:
        own: list[Hashable] = [names.get(dim, dim) for dim in variable.dims]
        dims = tuple(dim for dim in order if dim in own)
        source = Picked.of(variable.source, order=list(map(own.index, dims)))
        return replace(variable, source=source, dims=dims, mask=variable.mask and moved(variable.mask))

    return part.replaced(moved(part.variable), Frame(sizes, renamed, frame.declared_spatial).only(order))
