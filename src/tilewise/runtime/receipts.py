"""What a running task tells the driver: its progress, its value, and any cells of a result in memory."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any


@dataclass
class Receipt:
    """In the driver's process, progress goes to `report` at once. Elsewhere it adds up and travels back."""

    report: Callable[[int], Any] | None = None
    cancelled: Callable[[], bool] | None = None
    units: int = 0
    parcels: list[Any] = field(default_factory=list)
    value: Any = None


_CURRENT: ContextVar[Receipt | None] = ContextVar("receipt", default=None)


def run_task(fn: Callable[[Any], Any], task: Any, receipt: Receipt) -> Receipt:
    token = _CURRENT.set(receipt)
    try:
        receipt.value = fn(task)
    finally:
        _CURRENT.reset(token)
    return receipt


def advance(units: int = 0) -> None:
    """From inside a task: count progress, and stop here if the job has failed or was interrupted."""
    _advance(_CURRENT.get(), units)


def _advance(receipt: Receipt | None, units: int) -> None:
    if receipt is None:
        return
    if receipt.cancelled is not None and receipt.cancelled():
        raise CancelledError
    receipt.units += units
    if receipt.report is not None and units:
        receipt.report(units)


def reporter() -> Callable[[int], None]:
    """From inside a task: its `advance`, for a job that it runs, whose own tasks have other receipts."""
    return partial(_advance, _CURRENT.get())


def units_done() -> int:
    """From inside a task: its progress so far."""
    return receipt.units if (receipt := _CURRENT.get()) else 0


def post(parcel: Any) -> None:
    """From inside a task: send `parcel` to the driver when the task ends."""
    receipt = _CURRENT.get()
    assert receipt is not None
    receipt.parcels.append(parcel)
