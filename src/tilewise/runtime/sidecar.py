"""A fresh interpreter beside a forked process, for libraries that cannot run after a fork.

It is started with `subprocess`, since DataLoader workers are daemons and may have no `multiprocessing`
children. It ends when its owner's end of the pipe closes.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from tilewise.runtime.forks import PerProcess, forked

T = TypeVar("T")


class _Sidecar:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        command = [sys.executable, "-c", "from tilewise.runtime.sidecar import serve; serve()"]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)

    def call(self, fn: Callable[..., T], args: tuple[Any, ...]) -> T:
        request = pickle.dumps((fn, args), pickle.HIGHEST_PROTOCOL)
        with self._lock:
            self._process.stdin.write(request)
            self._process.stdin.flush()
            error, result = pickle.load(self._process.stdout)
        if error is not None:
            raise error
        return result


_SIDECAR = PerProcess(_Sidecar)


def call_unforked(fn: Callable[..., T], *args: Any) -> T:
    """`fn(*args)`: here, or in the sidecar if this process was forked."""
    return _SIDECAR.get().call(fn, args) if forked() else fn(*args)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests: Any = sys.stdin.buffer
    while requests.peek(1):
        try:
            fn, args = pickle.load(requests)
            reply = None, fn(*args)
        except Exception as error:
            reply = error, None  # type: ignore[assignment]
        try:
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
        except BrokenPipeError:
            os._exit(0)
