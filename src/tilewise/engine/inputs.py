"""The door: any `data` argument, split into sources and labels."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import xarray as xr

from tilewise.coords import meaning
from tilewise.coords.bounds import keep_bounds
from tilewise.coords.frame import Frame, declared_nodata, mask_of
from tilewise.engine.arguments import held_by
from tilewise.storage import opening
from tilewise.storage.formats.pyramids.levels import LABELS_MARK
from tilewise.storage.sources.base import Source
from tilewise.storage.sources.wrapping import as_source


@dataclass(frozen=True)
class Variable:
    source: Source
    dims: tuple[Hashable, ...]
    attrs: dict[Any, Any] = field(default_factory=dict)
    #: As `declared_nodata` gives it.
    nodata: Any = None
    #: False where a mask band or transparency hides cells. It has some of the dimensions.
    mask: "Variable | None" = None

    @property
    def is_labels(self) -> bool:
        """Whether its metadata, such as a palette or class names, says that the values are classes or ids."""
        key, value = LABELS_MARK
        classes = meaning.class_names(self.attrs) or meaning.colormap_of(self.attrs)
        return str(self.attrs.get(key)) == value or "flag_meanings" in self.attrs or bool(classes)

    @property
    def held_nodata(self) -> Any:
        """`nodata` as a scalar of the cells' dtype, if they are real numbers and can hold it."""
        return held_by(self.source.dtype, self.nodata) if self.source.dtype.kind in "biuf" else None


@dataclass(frozen=True)
class Input:
    """`variables` holds one array under its name (None if it has none), unless there are `several`."""

    variables: dict[Hashable, Variable]
    frame: Frame
    #: Whether it came as xarray or as a path, so that results are xarray.
    labelled: bool
    #: Whether it came as a `Dataset` or a dict, even of one array.
    several: bool = False
    attrs: dict[Any, Any] = field(default_factory=dict)

    @property
    def sources(self) -> list[Source]:
        return [variable.source for variable in self.variables.values()]

    @property
    def mask(self) -> Variable | None:
        """The one that its variables share."""
        return next((variable.mask for variable in self.variables.values() if variable.mask), None)

    def geometry(self) -> dict[str, Any]:
        """What resuming compares of a source."""
        shapes = [list(source.shape) for source in self.sources]
        dims = [str(dim) for dim in self.frame.dims]
        dtypes = [str(source.dtype) for source in self.sources]
        return {"source shape": shapes, "source dtype": dtypes, "source dims": dims}


def take_input(data: Any, storage_options: Mapping[str, Any] | None = None) -> Input:
    """Nothing is read but metadata and coordinates."""
    if isinstance(data, str | os.PathLike):
        data = opening.open(data, storage_options=storage_options)
    if isinstance(data, xr.Variable):
        data = xr.DataArray(data)
    if isinstance(data, xr.DataArray):
        return Input({data.name: _variable(data.variable, mask_of(data))}, Frame.of(data), labelled=True)
    if isinstance(data, xr.Dataset):
        # Opened without decode_coords="all", a dataset has its CRS and its cell bounds among the data.
        data, keys = keep_bounds(data), ("grid_mapping", "bounds", "climatology")
        links = (v.attrs.get(key) for v in data.variables.values() for key in keys)
        if linked := [name for name in links if isinstance(name, str) and name in data.data_vars]:
            data = data.set_coords(linked)
        if not data.data_vars:
            raise ValueError("The Dataset has no data variables.")
        variables = {name: _variable(data.variables[name], mask_of(data)) for name in data.data_vars}
        return Input(variables, Frame.of(data), labelled=True, several=True, attrs=dict(data.attrs))
    source = as_source(data)
    frame = Frame.unnamed(source.shape)
    return Input({None: Variable(source, frame.dims)}, frame, labelled=False)


def _variable(variable: xr.Variable, mask: xr.Variable | None) -> Variable:
    hiding = _variable(mask, None) if mask is not None and set(mask.dims) <= set(variable.dims) else None
    attrs = meaning.decoded_attrs(variable)
    return Variable(as_source(variable), variable.dims, attrs, declared_nodata(variable), hiding)
