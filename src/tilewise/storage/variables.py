"""A source with what explains its cells."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import xarray as xr

from tilewise.coords.frame import declared_nodata
from tilewise.coords.values import meaning
from tilewise.runtime.checks import held_by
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

    @classmethod
    def of(cls, variable: xr.Variable, mask: xr.Variable | None = None) -> "Variable":
        hiding = cls.of(mask) if mask is not None and set(mask.dims) <= set(variable.dims) else None
        attrs = meaning.decoded_attrs(variable)
        return cls(as_source(variable), variable.dims, attrs, declared_nodata(variable), hiding)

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
