"""Sending a job's function to other processes once, and bringing their exceptions back as they were."""

import pickle
import threading
import traceback
import types
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle

from tilewise.runtime.receipts import Receipt, run_task


def pack(value: Any, what: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise TypeError(
            f"{what} cannot be pickled for other processes: {error}. Open files, locks and connections "
            'inside the function, or use executor="threads".'
        ) from error


def parts_of(value: Any) -> list[Any]:
    """The objects that `value` is made of, as far as it pickles. Arrays' cells are not copied."""
    parts: list[Any] = []

    class Walker(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            parts.append(part)
            if type(part).__module__ != "numpy" or isinstance(part, type):
                try:
                    special = super().reducer_override(part)
                    plain = special is NotImplemented and not callable(part)
                    return (
                        part.__reduce_ex__(5) if plain and type(part) not in self.dispatch_table else special
                    )
                except Exception:
                    pass
            return int, ()

    Walker(types.SimpleNamespace(write=lambda data: None)).dump(value)
    return parts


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
        for form in (error, _Rebuilt(error)):
            try:
                pickled = cloudpickle.dumps(form)
                if str(pickle.loads(pickled)) == str(error):
                    return cls(pickled, trace)
            except Exception:
                continue
        return cls(pickle.dumps(RuntimeError("".join(traceback.format_exception_only(error)))), trace)

    def throw(self) -> None:
        raise pickle.loads(self.pickled) from WorkerTraceback("\n" + self.trace)


@dataclass
class _Rebuilt:
    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        kind = type(self.error)
        return _new_error, (kind, self.error.args), vars(self.error)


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
        outcome.throw()
    return outcome
