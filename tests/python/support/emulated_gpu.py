"""Runs operators on the stand-in driver's CUDA tensors, by doing their arithmetic on the CPU.

This is a pytest plugin, for a process of its own. It shows where each tensor lies, and that no
operator mixes devices. Each operator waits for its stream, so it shows nothing of a GPU's timing.
"""

import ctypes
import os

FOLDER = os.environ["TOWLINE_TEST_STAND_INS"]
# The hooks must be loaded before PyTorch's CUDA library, and the streams after it.
hooks = ctypes.CDLL(f"{FOLDER}/libtorch_hooks.so")
hooks.towline_resolve.argtypes = [ctypes.c_void_p, ctypes.c_uint64]
hooks.towline_resolve.restype = ctypes.c_void_p

# ruff: noqa: E402
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import towline

ctypes.CDLL(f"{FOLDER}/libtorch_streams.so")


def span(tensor):
    """Returns the number of bytes from the tensor's first element to the end of its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def shaped(memory, like):
    return memory.view(like.dtype).as_strided(like.shape, like.stride()).data


def on_cpu(tensor):
    """Returns a CPU tensor over a CUDA tensor's bytes. The streamer does not see it as an edit."""
    size = span(tensor)
    memory = (ctypes.c_char * size).from_address(
        hooks.towline_resolve(tensor.const_data_ptr(), size)
    )
    return shaped(torch.frombuffer(memory, dtype=torch.uint8), tensor)


class Gpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def allocated(self):
        self.sizes = {held: size for held, size in self.sizes.items() if not held.expired()}
        return sum(self.sizes.values())

    def allocate(self, values):
        memory = towline.Arena.empty({"": (torch.uint8, [span(values)])}, device="cuda")[""]
        self.sizes[StorageWeakRef(memory.untyped_storage())] = memory.nbytes
        self.peak = max(self.peak, self.allocated())
        made = shaped(memory, values)
        on_cpu(made).copy_(values)
        return made

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        on_gpu = [each for each in tensors if each.is_cuda]
        target = kwargs.get("device") or torch.device("cuda" if on_gpu else "cpu")
        if not (on_gpu or target.type == "cuda") or operator.is_view:
            return operator(*args, **kwargs)
        if on_gpu and operator is not torch.ops.aten.copy_.default:
            assert all(each.is_cuda or each.dim() == 0 for each in tensors), f"{operator} mixes"
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        for value, argument in zip(args, operator._schema.arguments, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                for each in tree_leaves(value):
                    each.data_ptr()  # A kernel takes a writable pointer.

        hooks.towline_wait_for_gpu()
        views = {id(each): on_cpu(each) for each in on_gpu}
        args, kwargs = tree_map_only(torch.Tensor, lambda t: views.get(id(t), t), (args, kwargs))
        inputs = {id(views.get(id(each), each)): each for each in tensors}

        def place(result):
            if id(result) in inputs:
                return inputs[id(result)]
            return self.allocate(result) if target.type == "cuda" else result

        return tree_map_only(torch.Tensor, place, operator(*args, **kwargs))


gpu = Gpu()
torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 0
torch.cuda._lazy_init = lambda: None
torch.cuda.is_current_stream_capturing = lambda: False
torch.accelerator.current_accelerator = lambda **_: None
torch.cuda.memory_allocated, torch.cuda.max_memory_allocated = gpu.allocated, lambda: gpu.peak
torch.cuda.reset_peak_memory_stats = lambda: setattr(gpu, "peak", gpu.allocated())


@pytest.fixture(autouse=True)
def emulating():
    with gpu, torch.autograd.set_multithreading_enabled(False):
        yield
