"""A dict of arrays, such as an image and its labels, as one input."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from tilewise.coords.agreement import require_agreement
from tilewise.coords.frame import Frame
from tilewise.engine.arguments import extents
from tilewise.engine.inputs import Input, take_input
from tilewise.runtime.checks import is_sequence


def join_members(data: Mapping[Hashable, Any], size: Any) -> tuple[Input, dict[Hashable, int]]:
    """The input, and `size` by dimension. Only the windowed dimensions have to agree."""
    members = {name: take_input(value) for name, value in data.items()}
    if not members or any(member.several for member in members.values()):
        raise ValueError(f"The dict must hold one or more arrays, and no Dataset; it has {list(members)}.")
    lead = max(members, key=lambda name: (_has_names(members[name].frame), len(members[name].frame.dims)))
    frame = members[lead].frame
    sizes = extents("size", size, frame)
    variables = {}
    for name, member in members.items():
        own = member.frame if name == lead else _named_like(member.frame, members[lead].frame, size, sizes)
        shared = [dim for dim in own.dims if dim in sizes]
        if not shared:
            raise ValueError(
                f"{name!r} has none of the windowed dimensions {list(sizes)}, but {list(own.dims)}. Rename them."
            )
        require_agreement((repr(lead), repr(name)), frame, own, shared)
        # An image's three bands and its labels' one are different dimensions.
        unwindowed = [dim for dim in own.dims if dim not in sizes and dim in frame.sizes]
        differ = [dim for dim in unwindowed if not _is_same_dimension(frame, own, dim)]
        on_those = [key for key, coord in own.coords.items() if set(coord.dims) & set(differ)]
        own = own.renamed({key: f"{key}_{name}" for key in (*differ, *on_those)})
        frame = Frame(frame.sizes | own.sizes, own.coords | frame.coords, frame.declared_spatial)
        (variable,) = member.variables.values()
        variables[name] = replace(variable, dims=own.dims)
    return Input(variables, frame, any(member.labelled for member in members.values()), several=True), sizes


def _has_names(frame: Frame) -> bool:
    return frame.dims != Frame.unnamed(frame.shape).dims


def _is_same_dimension(a: Frame, b: Frame, dim: Hashable) -> bool:
    first, second = a.index(dim), b.index(dim)
    return a.sizes[dim] == b.sizes[dim] and (first is None or second is None or first.equals(second))


def _named_like(frame: Frame, lead: Frame, size: Any, sizes: Mapping[Hashable, int]) -> Frame:
    """Give an array without names those of the lead's windowed dimensions."""
    if _has_names(frame):
        return frame
    windowed, ndim = list(sizes), len(frame.dims)
    if ndim == len(lead.dims):
        return frame.renamed(dict(zip(frame.dims, lead.dims, strict=True)))
    if ndim <= len(windowed) or is_sequence(size):
        axes = list(frame.dims[-len(windowed) :])
    elif isinstance(size, Mapping) and all(isinstance(key, int) for key in size):
        axes = list(extents("size", size, frame))
    else:
        raise ValueError(
            f"It is ambiguous which axes of the unnamed array of shape {frame.shape} are {windowed}. "
            "Name them with xr.DataArray(array, dims=…)."
        )
    others = {dim: f"{dim}_of_{ndim}" for dim in frame.dims if dim not in axes and dim in lead.dims}
    return frame.renamed(others | dict(zip(axes, windowed[-len(axes) :], strict=True)))
