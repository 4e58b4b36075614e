"""Running Python code in another process, without waiting for its imports.

Each process is forked from a server that has imported tilewise and its libraries, and has used none of them. Tests of
what an import loads, or of a fresh interpreter's hashes, start a Python of their own.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import types
from contextlib import contextmanager
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["script_server"])
# The server does not get this process's `sys.path`.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)


def _main(code, arguments, folder, environment, log):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs inherit it ignored.
    os.chdir(folder)
    os.environ.update(environment)
    for stream, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(log, name), os.O_WRONLY), stream)
    sys.argv[1:] = map(str, arguments)
    sys.path.insert(0, "")
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    try:
        exec(compile(code, "<script>", "exec"), vars(main))
    finally:
        threading._shutdown()  # As when Python ends. It stops loky's workers, which would otherwise be waited for.


@contextmanager
def started(code, *arguments, cwd="."):
    """A `multiprocessing.Process`. Leaving waits for it, and gives it `out` and `err`: what it has printed."""
    with tempfile.TemporaryDirectory() as log:
        for name in ("out", "err"):
            Path(log, name).touch()
        process = _CONTEXT.Process(
            target=_main, args=(code, arguments, Path(cwd).resolve(), dict(os.environ), log)
        )
        process.start()
        try:
            yield process
            process.join()
        finally:
            process.kill()
        process.out, process.err = (Path(log, name).read_text() for name in ("out", "err"))


def run_script(code, *arguments, cwd=".", status=0):
    """What it prints, or with another `status` its errors."""
    with started(code, *arguments, cwd=cwd) as process:
        pass
    assert process.exitcode == status, process.out[-2000:] + process.err[-6000:]
    return process.err if status else process.out
