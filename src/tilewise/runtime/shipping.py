"""Sending a job's function to other processes once, and bringing their exceptions back as they were."""

import io
import pickle
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle

from tilewise.runtime.extras import is_instance
from tilewise.runtime.receipts import Receipt, run_task


class _Pickler(cloudpickle.Pickler):
    """It notes the futures that it meets: they stand for data that only a Dask cluster can give."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.futures: list[Any] = []
        self.paths: list[str] = []
        self.needs_gpu = False

    def reducer_override(self, part: Any) -> Any:
        if is_instance(part, "distributed", "Future"):
            self.futures.append(part)
        if type(part).__module__.startswith("tilewise.models") and getattr(part, "needs_gpu", False):
            self.needs_gpu = True
        if type(part).__module__.startswith("tilewise.storage"):
            self.paths += getattr(part, "paths_read", ())
        return super().reducer_override(part)


def pack(value: Any, what: str) -> tuple[bytes, list[Any], list[str], bool]:
    """The pickle of `value`, the Dask futures and local paths in it, and whether it has a model that needs a GPU."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    except Exception as error:
        raise TypeError(
            f"{what} cannot be pickled for other processes: {error}. Open files, locks and connections "
            'inside the function, or use executor="threads".'
        ) from error
    return file.getvalue(), pickler.futures, pickler.paths, pickler.needs_gpu


class WorkerTraceback(Exception):
    """The cause of an exception from another process: its traceback there."""


@dataclass
class Failure:
    pickled: bytes
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        trace = "".join(traceback.format_exception(error))
        # The usual pickle calls the class with `args`, which fails for many a user's exception.
        problem: object = "it came back with another message"
        for form in (error, _Rebuilt(error)):
            try:
                pickled = cloudpickle.dumps(form)
                if str(pickle.loads(pickled)) == str(error):
                    return cls(pickled, trace)
            except Exception as reason:
                problem = reason
        text = "".join(traceback.format_exception_only(error))
        return cls(pickle.dumps(RuntimeError(f"{text}It cannot be pickled: {problem}")), trace)


@dataclass
class _Rebuilt:
    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_error, (type(self.error), self.error.args), vars(self.error)


def _new_error(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *args)


_FUNCTIONS: OrderedDict[str, Callable[[Any], Any]] = OrderedDict()
_LOADING = threading.Lock()
_RUNNING: list[str] = []


def work(
    token: str, fetch: Callable[[], bytes] | None, task: bytes, cancelled: Callable[[], bool] | None = None
) -> bytes | None:
    """Run one task in a worker, giving a pickled `Receipt` or `Failure`.

    `fetch` gives the pickled function, and is called only for a job's first task here. Without it, that
    task is answered with None.
    """
    _RUNNING.append(token)
    try:
        with _LOADING:
            if (fn := _FUNCTIONS.get(token)) is None:
                if fetch is None:
                    return None
                if len(_FUNCTIONS) > 1:  # Two jobs may share a worker. Older ones would only hold memory.
                    _FUNCTIONS.popitem(last=False)
                fn = _FUNCTIONS[token] = pickle.loads(fetch())
        receipt = run_task(fn, pickle.loads(task), Receipt(cancelled=cancelled))
        receipt.cancelled = None
        return bytes(cloudpickle.dumps(receipt))
    except Exception as error:
        return pickle.dumps(Failure.of(error))
    finally:
        _RUNNING.remove(token)


def forget(token: str) -> bool:
    """Drop a job's function from this worker. Returns whether tasks of it are still running here."""
    _FUNCTIONS.pop(token, None)
    return token in _RUNNING


def unpack(answer: bytes) -> Receipt:
    outcome = pickle.loads(answer)
    if isinstance(outcome, Failure):
        raise pickle.loads(outcome.pickled) from WorkerTraceback("\n" + outcome.trace)
    return outcome
