import numpy as np
import pytest

from tilewise.storage.outputs.values import KeptValues
from tilewise.storage.stores.location import Location


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:200], lambda b: bytes(len(b)), lambda b: b[:300] + bytes(99) + b[399:]],
)
def test_a_value_that_a_power_cut_damaged_is_made_again(tmp_path, damage):
    kept = KeptValues(Location.of(tmp_path), resuming=True)
    kept.put("a", {"cells": np.arange(1, 100)}, sync=False)
    assert kept.get("a")["cells"].sum() == 4950
    (path,) = tmp_path.rglob("*.npz")
    path.write_bytes(damage(path.read_bytes()))
    assert kept.get("a") is None
