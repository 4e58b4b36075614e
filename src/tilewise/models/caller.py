"""What torch keeps for each thread, carried from the thread that starts a job to those that run its model."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Caller:
    """Attributes:
    autocast: The kinds of device on which it is on, each with its dtype.
    gpu: The current CUDA device, if CUDA is in use.
    """

    autocast: tuple[tuple[str, Any], ...] = ()
    no_grad: bool = False
    gpu: int | None = None

    @classmethod
    def now(cls) -> "Caller":
        if (torch := sys.modules.get("torch")) is None:
            return cls()
        kinds = [kind for kind in ("cpu", "cuda", "mps") if torch.is_autocast_enabled(kind)]
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        return cls(tuple((k, torch.get_autocast_dtype(k)) for k in kinds), not torch.is_grad_enabled(), gpu)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process chooses its own GPU."""
        return Caller, (self.autocast, self.no_grad)

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.autocast or self.no_grad or self.gpu is not None:
                import torch

                for kind, dtype in self.autocast:
                    stack.enter_context(torch.autocast(kind, dtype))
                if self.no_grad:
                    stack.enter_context(torch.no_grad())
                if self.gpu is not None:
                    stack.enter_context(torch.cuda.device(self.gpu))
            yield
