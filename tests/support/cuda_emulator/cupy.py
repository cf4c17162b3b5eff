"""A stand-in for the part of CuPy that maxmorph uses, on host memory, and as strict as CuPy.

Arrays never mix with NumPy's or convert to them implicitly. While a graph is captured nothing may
synchronise, upload or call cuBLAS, and a replay repeats each operation on the same memory.
"""

import collections
import contextlib
import ctypes
import itertools
import operator
import sys
import types

import numpy as np

state = types.SimpleNamespace(device=0, streams={}, graph=None, synchronisations=0, allocator=None)
# Pairs of the stream that waits (or "host") and the stream that it waits for.
state.stream_waits = collections.deque(maxlen=100)


def _check_not_capturing(operation):
    if state.graph is not None:
        raise RuntimeError(f"{operation} during stream capture")


def _synchronise():
    _check_not_capturing("a synchronisation")
    state.synchronisations += 1


def enqueue(work):
    """Call `work` now, or at each replay of the graph that is being captured."""
    return work() if state.graph is None else state.graph.append(work)


def _unwrap(value):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, ndarray):
        if value.device.id != state.device:
            raise ValueError("the array is on another device than the current one")
        return value.host
    return type(value)(map(_unwrap, value)) if type(value) in (list, tuple) else value


_COPY_FUNCTIONS = np.ndarray.copy, np.ndarray.reshape, np.ravel


def _has_noncanonical_bools(value):
    is_live_bool = isinstance(value, np.ndarray) and value.dtype == bool and state.graph is None
    return is_live_bool and (value.view(np.uint8) > 1).any()


def _wrap_kernel(function):
    """Wrap a NumPy function that returns a new array, or fills `out`."""

    def call(*arguments, out=None, **options):
        arguments, options = _unwrap(arguments), {k: _unwrap(v) for k, v in options.items()}
        if function not in _COPY_FUNCTIONS and any(map(_has_noncanonical_bools, arguments)):
            raise ValueError("CuPy's result is undefined for a bool that is neither 0 nor 1")
        compute = np.errstate(all="ignore")(lambda: function(*arguments, **options))
        result = ndarray(np.array(compute())) if out is None else out
        if out is not None or state.graph is not None:
            target = _unwrap(result)
            enqueue(lambda: np.copyto(target, compute()))
        return result

    return call


def _wrap_view(function):
    def call(array, *arguments):
        view = function(array.host, *arguments)
        if view.size and not np.may_share_memory(view, array.host):
            return _wrap_kernel(function)(array, *arguments)
        return ndarray(view, array.device.id)

    return call


def _wrap_host_call(function):
    def call(array):
        _synchronise()
        return function(array.host)

    return call


def _is_advanced(index):
    parts = [p for p in (index if type(index) is tuple else [index]) if isinstance(p, ndarray)]
    if any(part.dtype == bool for part in parts):
        _synchronise()
    return bool(parts)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner = ptr, size, owner
        self.device_id = state.device if device_id < 0 else device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


def _view_memory(pointer, shape, dtype, strides=None):
    block = (ctypes.c_char * pointer.mem.size).from_address(pointer.mem.ptr)
    block.memory = pointer.mem
    return np.ndarray(shape, dtype, block, pointer.ptr - pointer.mem.ptr, strides)


class ndarray:
    __array_ufunc__ = None

    def __init__(self, host, device=None, *, memptr=None, strides=None):
        if memptr is not None:  # CuPy's own signature: shape, dtype
            host, device = _view_memory(memptr, host, device, strides), memptr.mem.device_id
        self.host, self.device = host, Device(device)
        self.shape, self.strides, self.ndim = host.shape, host.strides, host.ndim
        self.dtype, self.size, self.itemsize = host.dtype, host.size, host.itemsize
        self.flags = types.SimpleNamespace(c_contiguous=host.flags.c_contiguous)

    @property
    def data(self):
        root = self.host
        while isinstance(root.base, np.ndarray):
            root = root.base
        memory = getattr(root.base, "memory", None) or types.SimpleNamespace(ptr=root.ctypes.data)
        return MemoryPointer(memory, self.host.ctypes.data - memory.ptr)

    @property
    def __cuda_array_interface__(self):
        return self.host.__array_interface__ | {"stream": get_current_stream().ptr or 1}

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __dlpack__(self, stream=None, **options):
        return self.host.__dlpack__(**options)

    def __dlpack_device__(self):
        return 2, self.device.id

    def __len__(self):
        return len(self.host)

    def __getitem__(self, index):
        if _is_advanced(index):
            return _wrap_kernel(operator.getitem)(self, index)
        index = index if type(index) is tuple else (index,)
        return ndarray(self.host[index if ... in index else (*index, ...)], self.device.id)

    def __setitem__(self, index, value):
        _is_advanced(index)
        target, index, value = _unwrap((self, index, value))
        enqueue(lambda: operator.setitem(target, index, value))

    def __matmul__(self, other):
        _check_not_capturing("cuBLAS")
        return _wrap_kernel(operator.matmul)(self, other)

    def astype(self, dtype, copy=True):
        return _wrap_kernel(np.ndarray.astype)(self, dtype) if copy or dtype != self.dtype else self

    get, __float__, __int__, __bool__ = map(_wrap_host_call, (np.array, float, int, bool))
    reshape, ravel, swapaxes = map(_wrap_view, (np.ndarray.reshape, np.ravel, np.swapaxes))
    view = _wrap_view(np.ndarray.view)


def _wrap_method(function):
    return lambda self, *arguments, **options: _wrap_kernel(function)(self, *arguments, **options)


for _name in "copy", "sum", "mean", "min", "max", "any", "all":
    setattr(ndarray, _name, _wrap_method(getattr(np.ndarray, _name)))
# During capture, computed indices are uninitialized.
ndarray.take = _wrap_method(
    lambda *a, **k: np.take(*a, mode="raise" if state.graph is None else "clip", **k)
)
for _name in "eq", "ne", "lt", "le", "gt", "ge", "invert", "neg", "abs":
    setattr(ndarray, f"__{_name}__", _wrap_method(getattr(operator, _name)))
for _name in "add", "sub", "mul", "truediv", "mod", "pow", "and", "or", "xor", "lshift", "rshift":
    _apply = getattr(operator, f"__{_name}__")
    setattr(ndarray, f"__{_name}__", _wrap_method(_apply))
    setattr(ndarray, f"__r{_name}__", _wrap_method(lambda a, b, f=_apply: f(b, a)))
    setattr(ndarray, f"__i{_name}__", lambda a, b, f=_apply: _wrap_kernel(f)(a, b, out=a))

_this = sys.modules[__name__]
for _name in (
    "zeros", "zeros_like", "full", "eye", "arange", "where", "minimum", "maximum", "sqrt", "square",
    "isfinite", "subtract", "argsort", "isnan", "array_equal",
    "count_nonzero", "sign", "rint",
):  # fmt: skip
    setattr(_this, _name, _wrap_kernel(getattr(np, _name)))
moveaxis, expand_dims, broadcast_to = map(
    _wrap_view, (np.moveaxis, np.expand_dims, np.broadcast_to)
)


def fuse(function):
    if not function.__name__.isidentifier():
        raise ValueError("Invalid kernel name")
    return function


def ascontiguousarray(a, dtype=None):
    if a.ndim and a.flags.c_contiguous and np.dtype(dtype or a.dtype) == a.dtype:
        return a
    return _wrap_kernel(np.ascontiguousarray)(a, dtype)


def concatenate(tup, axis=0):
    if len(tup) > 8:  # CuPy then passes their addresses to one kernel
        _check_not_capturing("an upload")
    return _wrap_kernel(np.concatenate)(tup, axis)


def clip(a, a_min, a_max, out=None):
    return _wrap_kernel(np.clip)(a, a_min, a_max, out=out)


def copyto(dst, src, casting="same_kind", where=None):
    dst, src, where = _unwrap((dst, src, True if where is None else where))
    enqueue(lambda: np.copyto(dst, src, casting, where))


def bincount(x, weights=None, minlength=None):
    _synchronise()
    return _wrap_kernel(np.bincount)(x, weights, minlength)


def may_share_memory(a, b):
    """As in CuPy, False for arrays whose allocations have different base pointers."""
    return a.data.mem.ptr == b.data.mem.ptr and np.may_share_memory(a.host, b.host)


def empty(shape, dtype=float):
    host = np.empty(shape, dtype)
    if state.allocator and host.size:
        host = _view_memory(state.allocator(host.nbytes), shape, dtype)
    host.reshape(-1).view(np.uint8)[...] = 0xFF
    return ndarray(host)


def empty_like(array):
    return empty(array.shape, array.dtype)


def asarray(a, dtype=None, blocking=False):
    if isinstance(a, ndarray):
        return ndarray(a.host.astype(dtype or a.dtype, copy=a.device.id != state.device))
    if (interface := getattr(a, "__cuda_array_interface__", None)) is not None:
        if interface.get("stream") is not None:
            state.stream_waits.append(("host", interface["stream"]))
        exporter = types.SimpleNamespace(__array_interface__=interface | {"version": 3}, owner=a)
        return ndarray(np.asarray(exporter))
    _check_not_capturing("an upload")
    host = np.array(a, dtype)
    return ndarray(host.astype(host.dtype.newbyteorder("=")))


def from_dlpack(array):
    if array.__dlpack_device__()[0] == 1:
        raise TypeError("CPU arrays cannot be directly imported to CuPy")
    capsule = array.__dlpack__(stream=get_current_stream().ptr or 1)
    exporter = types.SimpleNamespace(__dlpack__=lambda **options: capsule)
    return ndarray(np.from_dlpack(exporter))


@contextlib.contextmanager
def _using_allocator(allocator):
    outer, state.allocator = state.allocator, allocator
    try:
        yield
    finally:
        state.allocator = outer


class Device:
    def __init__(self, device=None):
        self.id, self._outer = state.device if device is None else device, []
        self.compute_capability = "90"

    def __enter__(self):
        self._outer.append(state.device)
        state.device = self.id

    def __exit__(self, *exception):
        state.device = self._outer.pop()


class Stream:
    _handles = itertools.count(0x1000, 0x10)

    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else next(self._handles)

    @classmethod
    def from_external(cls, other):
        stream = cls()
        _version, stream.ptr = other.__cuda_stream__()
        return stream

    def __enter__(self):
        self._outer, state.streams[state.device] = get_current_stream(), self
        return self

    def __exit__(self, *exception):
        state.streams[state.device] = self._outer

    def synchronize(self):
        _synchronise()
        state.stream_waits.append(("host", self.ptr))

    def is_capturing(self):
        return state.graph is not None

    def begin_capture(self):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        state.graph = []

    def end_capture(self):
        captured, state.graph = state.graph, None
        return types.SimpleNamespace(launch=lambda: [work() for work in captured])


class Event:
    def __init__(self, disable_timing=False):
        self.ptr = types.SimpleNamespace(stream=None)


def get_current_stream():
    return state.streams.get(state.device) or Stream(null=True)


class CUDARuntimeError(RuntimeError):
    pass


cuda = types.SimpleNamespace(
    Device=Device,
    Stream=Stream,
    get_current_stream=get_current_stream,
    MemoryPool=lambda: types.SimpleNamespace(malloc=None),
    MemoryPointer=MemoryPointer,
    UnownedMemory=UnownedMemory,
    Event=Event,
    using_allocator=_using_allocator,
    runtime=types.SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        getDeviceCount=lambda: 2,
        getDevice=lambda: state.device,
        pointerGetAttributes=lambda pointer: types.SimpleNamespace(device=state.device),
        eventRecord=lambda event, stream: setattr(event, "stream", stream),
        streamWaitEvent=lambda stream, event: state.stream_waits.append((stream, event.stream)),
        getDeviceProperties=lambda device: {"name": b"Shim"},
    ),
)
