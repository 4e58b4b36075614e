"""Progress bars."""

import sys
from typing import Any


def progress_bar(progress: bool | None, description: str, total: int | None, unit: str, done: int) -> Any:
    """A tqdm bar on stderr. With `progress=None` it shows only on terminals and in notebooks."""
    from tqdm.auto import tqdm

    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    large = total is None or total >= 10_000
    units = {"unit": f" {unit}", "unit_scale": large}
    return tqdm(desc=description, total=total, initial=done, disable=not progress, **units)
