"""The xarray accessors `.batch`, `.torch` and `.tf`, on both `DataArray` and `Dataset`."""

from typing import Any

import xarray as xr

from tilewise.runtime.extras import require
from tilewise.xbatcher.generators import BatchGenerator

__all__ = ["BatchAccessor", "TFAccessor", "TorchAccessor"]


class _Accessor:
    def __init__(self, xarray_obj: xr.Dataset | xr.DataArray) -> None:
        self._obj = xarray_obj

    def _array(self) -> xr.Variable:
        """The one array that becomes a tensor, computed."""
        if isinstance(self._obj, xr.DataArray):
            return self._obj.variable.compute()
        if len(self._obj.data_vars) != 1:
            raise ValueError(
                f"A tensor holds one variable, but this Dataset has {list(self._obj.data_vars)}. "
                "Select one, or stack them with .to_dataarray()."
            )
        (array,) = self._obj.data_vars.values()
        return array.variable.compute()


@xr.register_dataarray_accessor("batch")
@xr.register_dataset_accessor("batch")
class BatchAccessor(_Accessor):
    """`data.batch`."""

    def generator(self, *args: Any, **kwargs: Any) -> BatchGenerator:
        """`BatchGenerator(data, *args, **kwargs)`."""
        return BatchGenerator(self._obj, *args, **kwargs)


@xr.register_dataarray_accessor("torch")
@xr.register_dataset_accessor("torch")
class TorchAccessor(_Accessor):
    """`data.torch`, for a `DataArray` or a `Dataset` of one variable."""

    def to_tensor(self) -> Any:
        """A copy of the values, as a `torch.Tensor`."""
        return require("torch", "torch").tensor(self._array().data)

    def to_named_tensor(self) -> Any:
        """The same with the dimensions' names, on releases of PyTorch that have named tensors."""
        array = self._array()
        return require("torch", "torch").tensor(array.data, names=array.dims)


@xr.register_dataarray_accessor("tf")
@xr.register_dataset_accessor("tf")
class TFAccessor(_Accessor):
    """`data.tf`, for a `DataArray` or a `Dataset` of one variable."""

    def to_tensor(self) -> Any:
        """The values, as a `tensorflow.Tensor`."""
        return require("tensorflow", "tensorflow").convert_to_tensor(self._array().data)
