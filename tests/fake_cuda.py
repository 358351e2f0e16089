"""A mock GPU for a CPU build of torch.

Tensors on the mock GPU are marked CPU tensors, so data-dependent code and autograd run. `FakeCuda` enforces CUDA's
rules for them: devices must not mix, NumPy cannot read them, and autocast produces CUDA's dtypes, which it queries from
torch's FakeTensorMode. It also records each call at which the host would synchronize with the device.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

CUDA = torch.device("cuda", 0)
_DEVICE_ATTRIBUTES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_VALUE_READING_OPS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__"}
_DYNAMIC_SHAPE_OPS = {"nonzero", "unique", "masked_select", "nms", "bincount", "argwhere"}
_CROSS_DEVICE_OPS = {
    "copy_",
    "__set__",
    "_has_compatible_shallow_copy_type",
    "new_tensor",
    "view_as",
    "expand_as",
    "type_as",
}
# CUDA's autocast has no rule for these, and querying FakeTensorMode for that is slow.
_NO_AUTOCAST = {"__get__", "__set__", "__getitem__", "__setitem__", "to", "float", "half", "backward", "size", "dim"}


def is_on_gpu(value):
    return isinstance(value, torch.Tensor) and value.__dict__.get("on_gpu", False)


def _mark_as_gpu(value):
    if isinstance(value, torch.Tensor):
        value.__dict__["on_gpu"] = True
    return value


def _is_float_tensor(value):
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.float32)


def _cast_floats(values, dtype):
    return tree_map(lambda value: value.to(dtype) if _is_float_tensor(value) else value, values)


def _find_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def _get_device_type(value):
    return torch.device(value).type if isinstance(value, str | torch.device) else None


def _make_fake_tensor(value, float_dtype):
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty(value.shape, dtype=float_dtype if _is_float_tensor(value) else value.dtype, device="cuda")


def _query_autocast_dtype(func, args, kwargs):
    """Return the dtype in which CUDA's autocast runs `func`, or None if autocast does not apply to it."""
    for input_dtype, autocast_dtype in (torch.float32, torch.float16), (torch.float16, torch.float32):
        make_fake = partial(_make_fake_tensor, float_dtype=input_dtype)
        try:
            with mock.patch("torch.cuda.is_available", lambda: False), FakeTensorMode(), torch.no_grad():
                result = func(*tree_map(make_fake, args), **tree_map(make_fake, kwargs))
        except Exception:  # a CPU build cannot fake every function
            continue
        if isinstance(result, torch.Tensor) and result.dtype == autocast_dtype and "dtype" not in kwargs:
            return autocast_dtype
    return None


class FakeCuda(TorchFunctionMode):
    """Intercepts torch calls. `sync_counts` maps (module, function) to the synchronizations that it caused."""

    def __init__(self):
        super().__init__()
        self.sync_counts = Counter()
        self._autocast_dtypes = {}

    def count_syncs(self, package):
        """Return the number of synchronizations that the code of `package` caused."""
        return sum(count for (module, _), count in self.sync_counts.items() if module.startswith(package))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__name__
        tensors = _find_tensors((args, kwargs))
        has_gpu_input = any(map(is_on_gpu, tensors))
        if name in ("to", "cpu", "cuda") and tensors:
            return self._move_tensor(name, args, kwargs)
        if name in ("_parse_to", "__deepcopy__"):
            return func(*args, **kwargs)
        if kwargs.get("device") is not None:
            return self._create_tensor(func, args, kwargs, has_gpu_input)
        if not has_gpu_input:
            return func(*args, **kwargs)

        if name == "__get__" and func.__self__.__name__ in _DEVICE_ATTRIBUTES:
            return _DEVICE_ATTRIBUTES[func.__self__.__name__]
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in ("__getitem__", "__setitem__"):
            self._check_indexing(name, args)
        elif name not in _CROSS_DEVICE_OPS and any(tensor.ndim and not is_on_gpu(tensor) for tensor in tensors):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")
        if name in _VALUE_READING_OPS or name in _DYNAMIC_SHAPE_OPS or (name == "where" and len(args) == 1):
            self._record_sync()
        if name == "__set__" and func.__self__.__name__ == "data":
            _mark_as_gpu(args[0])
        result = self._run_with_autocast(func, args, kwargs)
        return result if name == "copy_" else tree_map(_mark_as_gpu, result)

    def _create_tensor(self, func, args, kwargs, has_gpu_input):
        if _get_device_type(kwargs["device"]) != "cuda":
            return func(*args, **kwargs)
        result = func(*args, **kwargs | {"device": "cpu"})
        if func.__name__ in ("tensor", "as_tensor") and not has_gpu_input:  # a blocking copy from the host
            self._record_sync()
            result = result.clone()
        return tree_map(_mark_as_gpu, result)

    def _move_tensor(self, name, args, kwargs):
        source, *options = args
        non_blocking = kwargs.pop("non_blocking", False) or any(option is True for option in options)
        to_gpu = is_on_gpu(source) if name == "to" else name == "cuda"
        dtype = source.dtype
        for option in [*options, *kwargs.values()]:
            if isinstance(option, torch.Tensor):
                to_gpu = is_on_gpu(option)
                dtype = option.dtype
            elif isinstance(option, torch.dtype):
                dtype = option
            elif _get_device_type(option) is not None:
                to_gpu = _get_device_type(option) == "cuda"
        result = source.to(dtype, memory_format=kwargs.get("memory_format", torch.preserve_format))
        if to_gpu != is_on_gpu(source):
            result = result.clone()
            if not (non_blocking and to_gpu):
                self._record_sync()
        return _mark_as_gpu(result) if to_gpu else result

    def _check_indexing(self, name, args):
        indices = _find_tensors(args[1])
        if not is_on_gpu(args[0]):
            raise RuntimeError("indices should be on the same device as the indexed tensor (cpu)")
        if name == "__setitem__" and indices and isinstance(args[2], torch.Tensor) and args[2].ndim:
            assert is_on_gpu(args[2]), "expected all tensors to be on the same device"
        if any(index.dtype == torch.bool or not index.ndim or not is_on_gpu(index) for index in indices):
            self._record_sync()

    def _run_with_autocast(self, func, args, kwargs):
        name = func.__name__
        if name in _NO_AUTOCAST or not torch.is_autocast_enabled("cuda"):
            return func(*args, **kwargs)
        if name in ("roi_align", "nms"):  # torchvision computes in float32, and returns features in the input dtype
            result = func(*_cast_floats(args, torch.float32), **kwargs)
            return result.to(args[0].dtype) if name == "roi_align" else result
        if func not in self._autocast_dtypes:
            self._autocast_dtypes[func] = _query_autocast_dtype(func, args, kwargs)
        dtype = self._autocast_dtypes[func]
        if dtype is None:
            return func(*args, **kwargs)
        # The computation is in float32 regardless, because half precision is very slow on a CPU.
        result = func(*_cast_floats(args, torch.float32), **_cast_floats(kwargs, torch.float32))
        return _cast_floats(result, dtype)

    def _record_sync(self):
        """Attribute a synchronization to the innermost caller in coal_d2 or Detectron2."""
        frame = sys._getframe()
        while frame and {"coal_d2", "detectron2"}.isdisjoint(Path(frame.f_code.co_filename).parts[-5:]):
            frame = frame.f_back
        if frame:
            self.sync_counts[frame.f_globals["__name__"], frame.f_code.co_name] += 1


@contextmanager
def fake_cuda():
    """Make torch report one GPU, and yield the active `FakeCuda`."""
    return_values = {
        "torch.cuda.is_available": True,
        "torch.cuda.is_current_stream_capturing": False,
        "torch.cuda.device_count": 1,
        "torch.cuda._lazy_init": None,
    }
    original_deepcopy = torch.nn.Parameter.__deepcopy__

    def copy_parameter(parameter, memo):
        result = original_deepcopy(parameter, memo)
        return _mark_as_gpu(result) if is_on_gpu(parameter) else result

    with ExitStack() as stack:
        stack.enter_context(mock.patch("torch.nn.Parameter.__deepcopy__", copy_parameter))
        for target, return_value in return_values.items():
            stack.enter_context(mock.patch(target, lambda *_, value=return_value: value))
        yield stack.enter_context(FakeCuda())
