"""The directions of a volume's axes, which a medical scan's affine may tilt or swap.

The coordinates x, y and z measure along the volume's own axes. The scalar coordinate `orientation` turns them into the
scanner's: `world = directions @ (x, y, z)`. So slicing and downsampling need to change only the 1-D coordinates.
"""

from collections.abc import Hashable

import numpy as np
import xarray as xr

from tilewise.coords.frame import Frame

NAME = "orientation"


def split_affine(affine: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A 4 × 4 affine as directions, and the step and start of each coordinate.

    An axis that runs against the world's gets a falling coordinate, so an untilted scan has the world's own.
    """
    columns = affine[:3, :3]
    signs = np.sign(columns[np.abs(columns).argmax(axis=0), range(3)])
    steps = np.linalg.norm(columns, axis=0) * signs
    directions = columns / steps + 0.0
    return directions, steps, np.linalg.solve(directions, affine[:3, 3])


def join_affine(directions: np.ndarray, steps: np.ndarray, starts: np.ndarray) -> np.ndarray:
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = directions * steps, directions @ starts
    return affine


def directions_of(frame: Frame) -> np.ndarray | None:
    attrs = getattr(frame.coords.get(NAME), "attrs", {})
    return np.reshape(np.asarray(attrs["directions"], float), (3, 3)) if "directions" in attrs else None


def as_coordinate(directions: np.ndarray, **attrs: object) -> dict[Hashable, xr.Variable]:
    return {NAME: xr.Variable((), 0, {"directions": directions.ravel(), **attrs})}
