"""Gives a PyTorch without CUDA the GPUs of our simulator of the CUDA driver, which reshard then loads.

Tensors are PyTorch's own, on the device "cuda", and their addresses are the simulator's: to touch one from the host is
a segmentation fault. A plain copy is queued on the thread's current stream, and runs late. Any other operator reads its
operands through that stream, runs on the host, and queues its results. There is no autograd, and nothing is freed.
"""

import contextlib
import ctypes
import os
import threading
import types
import warnings
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

import torch
from torch.utils._pytree import tree_map
from torch.utils.dlpack import from_dlpack, to_dlpack

from jobs import PROGRAM

FOLDER = Path(PROGRAM).parent / "tests" / "cuda" / "simulated"
CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
NOT_READY = 600
IPC_BLOCK = 2 << 20

driver = None
allocated = 0  # By PyTorch, as opposed to reshard.
granule = 1
registrations = []


class Current(threading.local):
    def __init__(self):
        self.gpu = 0
        self.streams = {}


current = Current()


def why_not():
    if torch.version.cuda:
        return "the simulated GPUs need a PyTorch without CUDA"
    if not (FOLDER / "libnccl.so.2").exists():
        return f"the simulator has not been built in {FOLDER}"
    return None


def call(gpu, function, *arguments):
    context = c_void_p()
    assert driver.cuDevicePrimaryCtxRetain(byref(context), gpu) == 0, f"there is no GPU {gpu}"
    driver.cuCtxPushCurrent_v2(context)
    status = getattr(driver, function)(*arguments)
    driver.cuCtxPopCurrent_v2(byref(context))
    assert status in (0, NOT_READY), f"{function} gave {status}"
    return status


def count(what):
    """As in controls.h, but that "device bytes" leaves out the tensors."""
    return driver.simulated_count(what.encode()) - (allocated if what == "device bytes" else 0)


def ordinal(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return current.gpu if index is None else index


class Stream:
    def __init__(self, device=None, priority=0, *, is_default=False):
        self.device = torch.device("cuda", ordinal(device))
        self.handle = c_void_p()
        if not is_default:
            call(self.device.index, "cuStreamCreateWithPriority", byref(self.handle), 1, 0)
        self.cuda_stream = self.handle.value or 0

    def event(self):
        event = c_void_p()
        call(self.device.index, "cuEventCreate", byref(event), 2)
        call(self.device.index, "cuEventRecord", event, self.handle)
        return event

    def synchronize(self):
        event = self.event()
        while call(self.device.index, "cuEventQuery", event) == NOT_READY:
            pass

    def query(self):
        return call(self.device.index, "cuEventQuery", self.event()) != NOT_READY

    def wait_stream(self, other):
        call(self.device.index, "cuStreamWaitEvent", self.handle, other.event(), 0)

    def copy(self, to, source, size):
        if size:
            call(self.device.index, "cuMemcpyAsync", c_uint64(to), c_uint64(source), c_size_t(size), self.handle)


def external_stream(handle, device):
    stream = Stream(device, is_default=True)
    stream.handle, stream.cuda_stream = c_void_p(handle), handle
    return stream


def current_stream(device=None):
    return current.streams.get(ordinal(device)) or Stream(device, is_default=True)


def set_device(device):
    current.gpu = ordinal(device)


def set_stream(stream):
    set_device(stream.device)
    current.streams[current.gpu] = stream


class OnDevice:
    def __init__(self, device):
        self.device = device

    def __enter__(self):
        self.before = current.gpu
        set_device(self.device)

    def __exit__(self, *exception):
        set_device(self.before)


@contextlib.contextmanager
def on_stream(stream):
    before = current_stream(stream.device)
    with OnDevice(stream.device):
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(before)


def sleep(cycles):
    """The simulator's time is counted in pieces of work."""
    scratch = empty((2,), dtype=torch.uint8).data_ptr()
    for _ in range(cycles // 100_000):
        current_stream().copy(scratch, scratch + 1, 1)


def bytes_at(gpu, address, size):
    """Rewrites the start of a DLTensor: its address, and then its device's type and number."""
    capsule = to_dlpack(torch.frombuffer((ctypes.c_char * max(size, 1)).from_address(address), dtype=torch.uint8))
    opened = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    (ctypes.c_int32 * 2).from_address(opened(capsule, b"dltensor") + 8)[:] = 2, gpu
    return from_dlpack(capsule)


def extent(shape, strides):
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def empty_strided(shape, strides, *, dtype=None, device=None, **ignored):
    global allocated
    dtype, gpu, address = dtype or torch.get_default_dtype(), ordinal(device), c_uint64()
    size = -(-max(extent(shape, strides), 1) * dtype.itemsize // granule) * granule
    call(gpu, "cuMemAlloc_v2", byref(address), c_size_t(size))
    allocated += size
    return bytes_at(gpu, address.value, size).view(dtype).as_strided(shape, strides).data


def empty(shape, **options):
    return empty_strided(shape, torch.empty(shape, device="meta").stride(), **options)


def unmap(tensor):
    """As an engine does when it sleeps."""
    call(tensor.device.index, "cuMemFree_v2", c_uint64(tensor.untyped_storage().data_ptr()))


def span(tensor):
    return extent(tensor.shape, tensor.stride()) * tensor.itemsize


def download(tensor):
    host = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    current_stream(tensor.device).copy(host.data_ptr(), tensor.data_ptr(), span(tensor))
    return host


def upload(tensor, host):
    current_stream(tensor.device).copy(tensor.data_ptr(), host.data_ptr(), span(tensor))
    return tensor


def copy(target, source, non_blocking=False):
    is_alike = (target.dtype, target.shape) == (source.dtype, source.shape)
    if target.is_cuda and source.device == target.device and is_alike and target.is_contiguous():
        return upload(target, source if source.is_contiguous() else download(source).contiguous())
    value = download(source) if source.is_cuda else source
    if not target.is_cuda:
        return target.copy_(value)
    upload(target, download(target).copy_(value))
    if not (non_blocking or source.is_cuda):
        current_stream(target.device).synchronize()
    return target


def on_the_host(operator, *arguments, **keywords):
    if operator.is_view or operator.overloadpacket.__name__ in ("set_", "_reshape_alias"):
        return operator.redispatch(CPU, *arguments, **keywords)
    originals = {}

    def lowered(value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            originals[host := download(value)] = value
            return host
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def raised(value):
        if not isinstance(value, torch.Tensor) or value in originals:
            return originals[value] if isinstance(value, torch.Tensor) else value
        return upload(empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device), value)

    device = keywords.get("device")
    arguments, keywords = tree_map(lowered, (arguments, keywords))
    device = device or next(iter(originals.values())).device
    result = operator(*arguments, **keywords)
    given = dict(zip((formal.name for formal in operator._schema.arguments), arguments, strict=False)) | keywords
    for formal in operator._schema.arguments:
        if formal.alias_info and formal.alias_info.is_write:
            host = given[formal.name]
            if host.shape != originals[host].shape:
                originals[host].set_(empty_strided(host.shape, host.stride(), dtype=host.dtype, device=device))
            upload(originals[host], host)
    return tree_map(raised, result)


class IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def share(storage):
    """Where PyTorch sends an event, this waits."""
    current_stream(storage.device).synchronize()
    handle = IpcHandle()
    call(storage.device.index, "cuIpcGetMemHandle", byref(handle), c_uint64(storage.data_ptr()))
    return storage.device.index, bytes(handle), storage.nbytes(), 0, b"", 0, b"", False


def open_shared(gpu, handle, size, *ignored):
    address = c_uint64()
    call(gpu, "cuIpcOpenMemHandle_v2", byref(address), IpcHandle.from_buffer_copy(handle), 1)
    return bytes_at(gpu, address.value, size).untyped_storage()


def unpinned(make):
    return lambda *arguments, pin_memory=False, **keywords: make(*arguments, **keywords)


def to(tensor, *arguments, original=torch.Tensor.to, **keywords):
    """The guard that `install` borrows knows no current GPU."""
    if arguments and str(arguments[0] if isinstance(arguments[0], str | torch.device) else "") == "cuda":
        arguments = torch.device("cuda", current.gpu), *arguments[1:]
    return original(tensor, *arguments, **keywords)


def install(visible="0,1,2,3", faults="", shareable=False):
    """For good, so call it in a job. Only `shareable` tensors can be pickled for another process."""
    global driver, granule
    os.environ.update(CUDA_VISIBLE_DEVICES=visible, RESHARD_SIMULATED_FAULTS=faults)
    granule = IPC_BLOCK if shareable else 1
    driver = ctypes.CDLL(FOLDER / "libcuda.so.1")
    ctypes.CDLL(FOLDER / "libnccl.so.2")
    driver.simulated_count.restype = ctypes.c_int64
    assert driver.cuInit(0) == 0

    # The meta device's guard does nothing, which is all that is needed.
    c10 = ctypes.CDLL(Path(torch.__file__).parent / "lib" / "libc10.so")
    guards, cuda, meta = (c_void_p * 15).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE"), 1, 14
    guards[cuda] = guards[meta]
    anything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    registrations.extend((anything, aten))
    anything.fallback(on_the_host, "CUDA")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, kernel in ("empty.memory_format", empty), ("empty_strided", empty_strided), ("copy_", copy):
            aten.impl(name, kernel, "CUDA")

    gpus = visible.split(",")
    vars(torch.cuda).update(
        ExternalStream=external_stream,
        Stream=Stream,
        _lazy_init=lambda: None,
        _sleep=sleep,
        current_device=ordinal,
        current_stream=current_stream,
        device=OnDevice,
        device_count=lambda: len(gpus),
        get_device_properties=lambda device: types.SimpleNamespace(uuid=f"simulated-{gpus[ordinal(device)]}"),
        is_available=lambda: True,
        is_initialized=lambda: True,
        set_device=set_device,
        set_stream=set_stream,
        stream=on_stream,
    )
    torch.Tensor.to = to
    resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda storage, size: (
        storage if storage.is_cuda and not size else resize(storage, size)
    )
    torch.empty = unpinned(torch.empty)
    torch.UntypedStorage._share_cuda_ = share
    torch.UntypedStorage._new_shared_cuda = staticmethod(open_shared)


def move(model, device):
    """With the tensors in plain attributes, and keeping every object."""
    for module in model.modules():
        for value in (module._parameters | module._buffers | vars(module)).values():
            if isinstance(value, torch.Tensor) and value.is_cpu:
                value.data = value.data.to(device)
