"""A Keras dataset over batch generators."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilewise.runtime.extras import require
from tilewise.xbatcher.accessors import TFAccessor
from tilewise.xbatcher.generators import BatchGenerator

if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = require("tensorflow", "tensorflow")

__all__ = ["CustomTFDataset"]


class CustomTFDataset(tf.keras.utils.Sequence):
    """Pairs of input and target tensors, for `model.fit`.

    Args:
        X_generator: The inputs.
        y_generator: The targets.
        transform: Applied to each input tensor.
        target_transform: Applied to each target tensor.
    """

    def __init__(
        self,
        X_generator: BatchGenerator,
        y_generator: BatchGenerator,
        *,
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__()
        self.X_generator = X_generator
        self.y_generator = y_generator
        self.transform = transform
        self.target_transform = target_transform

    def __len__(self) -> int:
        return len(self.X_generator)

    def __getitem__(self, idx: int) -> tuple[Any, Any]:
        inputs = _tensor(self.X_generator[idx], self.transform)
        return inputs, _tensor(self.y_generator[idx], self.target_transform)


def _tensor(batch: Any, transform: Callable[[Any], Any] | None) -> Any:
    tensor = TFAccessor(batch).to_tensor()
    return tensor if transform is None else transform(tensor)
