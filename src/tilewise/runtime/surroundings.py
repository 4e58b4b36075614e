"""What must be true of a cluster's machines before a job starts: the same tilewise, and the paths that it names."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

_MOST_CHECKED = 256

#: What a worker says: the hash of its tilewise, or None if it has none, and the paths that it lacks.
Findings = tuple[str | None, list[str]]


def inspector(paths: Sequence[str] = ()) -> Callable[[], Findings]:
    """The function is pickled whole, and names nothing of ours, since the worker may have another tilewise."""

    def inspect() -> tuple[str | None, list[str]]:
        from importlib.util import find_spec

        lacking = [path for path in paths if not os.path.exists(path)]
        if (spec := find_spec("tilewise")) is None or spec.origin is None:
            return None, lacking
        code = hashlib.blake2b(digest_size=6)
        for file in sorted(Path(spec.origin).parent.rglob("*.py"), key=Path.as_posix):
            code.update(file.read_bytes().replace(b"\r", b""))
        return code.hexdigest(), lacking

    return inspect


def require_fit(
    ask: Callable[[Callable[[], Findings]], Mapping[str, Findings]],
    read: Sequence[str],
    written: Sequence[str],
) -> None:
    """`ask` runs a function on every worker. Those must see the paths that are `read`, and share those `written`."""
    present = sorted({path for path in read if os.path.exists(path)})
    with ExitStack() as stack:
        # Every machine may have a folder of that name, so only a new file shows that it is the same one.
        markers = {stack.enter_context(_marker(Path(path))): path for path in written}
        inspect = inspector([*markers, *present[:: len(present) // _MOST_CHECKED + 1]])
        found, own = ask(inspect), inspect()[0]
    for worker, (code, lacking) in found.items():
        if code != own:
            has = (
                "no tilewise"
                if code is None
                else f"another tilewise (its code's hash is {code}, and ours {own})"
            )
            raise RuntimeError(f"The worker {worker} has {has}. Install the same release on every machine.")
        if lacking:
            raise FileNotFoundError(
                f"The worker {worker} cannot reach {markers.get(lacking[0], lacking[0])}. Sources, out and scratch "
                "must be in a bucket, or on a disk that every machine has at the same path."
            )


@contextmanager
def _marker(path: Path) -> Iterator[str]:
    folder = next(folder for folder in (path, *path.parents) if folder.is_dir())
    handle, name = tempfile.mkstemp(".partial", ".tilewise-", folder)
    os.close(handle)
    try:
        yield name
    finally:
        os.unlink(name)
