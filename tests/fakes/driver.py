"""cuda-bindings' driver API. Queued work runs only when something waits for it, and new memory is full of NaN."""

import ctypes
import itertools
import threading
from collections import deque
from contextlib import suppress
from functools import wraps
from typing import NamedTuple

import numpy as np
from cuda.bindings import driver as real
from cuda.pathfinder import DynamicLibNotFoundError

SUCCESS, FULL = real.CUresult.CUDA_SUCCESS, real.CUresult.CUDA_ERROR_OUT_OF_MEMORY
CONTEXTS = 1000  # a primary context's handle is this and its device's number
PINNED = "pinned"


class Block(NamedTuple):
    place: object  # a device's number, or PINNED
    size: int
    owner: object


class Work(NamedTuple):
    run: object
    pointers: list


def api(method):
    """Gives (status, value), as cuda-bindings does. Any call can be made to fail."""

    @wraps(method)
    def call(self, *arguments):
        if (signature := (method.__name__, *map(type, arguments))) not in self.checked:
            with suppress(DynamicLibNotFoundError):  # the real one converts its arguments, then looks for a driver
                getattr(real, method.__name__)(*arguments)
            self.checked.add(signature)
        if self.fails(method.__name__):
            return real.CUresult.CUDA_ERROR_UNKNOWN, None
        with self.lock:
            try:
                value = method(self, *arguments)
            except MemoryError:
                return FULL, None
        return (SUCCESS,) if value is None else (SUCCESS, value)

    return call


class Driver:
    CUresult, CUcontext = real.CUresult, real.CUcontext
    CUevent_flags, CUstream_flags = real.CUevent_flags, real.CUstream_flags

    def __init__(self):
        self.lock, self.checked, self.faults, self.calls = threading.RLock(), set(), [], []
        self.blocks, self.streams, self.events, self.retained = {}, {}, {}, []
        self.failing_call, self.largest_block, self.before_wait = None, 1 << 40, lambda stream: None
        self.uploads, self.downloads = [], []
        self._threads, self._handles = threading.local(), itertools.count(1)

    def require(self, condition, fault):
        """Faults are also kept, since the product turns what a thread raises into a result."""
        if not condition:
            self.faults.append(fault)
            raise AssertionError(fault)

    def fails(self, name):
        with self.lock:
            self.calls.append(name)
            return len(self.calls) == self.failing_call

    def leaks(self):
        return [*self.blocks.values(), *self.streams, *self.events, *self.retained, *self.contexts]

    @property
    def contexts(self):
        return self._threads.__dict__.setdefault("stack", [])

    @property
    def device(self):
        self.require(self.contexts, "no context is current")
        return self.contexts[-1] - CONTEXTS

    def find(self, pointer, size):
        with self.lock:
            return next((b for start, b in list(self.blocks.items()) if 0 <= pointer - start <= b.size - size), None)

    def view(self, pointer, shape, dtype, device):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self.require(getattr(self.find(pointer, size), "place", None) == device, "not this device's memory")
        return np.frombuffer((ctypes.c_char * size).from_address(pointer), dtype).reshape(shape)

    def queue(self, stream, run, *pointers):
        with self.lock:
            self.require(self.streams.get(stream, [None])[0] == self.device, "not a stream of this context")
            self.streams[stream][1].append(Work(run, list(pointers)))

    def pending(self, pointer=None):
        with self.lock:
            waiting = [work for _, queue in self.streams.values() for work in queue if work.pointers]
            if pointer is None:
                return waiting
            return [work for work in waiting if any(self.find(p, 1) is self.blocks[pointer] for p in work.pointers)]

    @api
    def cuInit(self, flags):
        self.require(flags == 0, "cuInit takes no flags")

    @api
    def cuDeviceGet(self, index):
        return real.CUdevice(index)

    @api
    def cuDevicePrimaryCtxRetain(self, device):
        self.retained.append(int(device))
        return real.CUcontext(CONTEXTS + int(device))

    @api
    def cuDevicePrimaryCtxRelease(self, device):
        self.retained.remove(int(device))

    @api
    def cuCtxPushCurrent(self, context):
        self.require(int(context) - CONTEXTS in self.retained, "the context is gone")
        self.contexts.append(int(context))

    @api
    def cuCtxPopCurrent(self):
        return real.CUcontext(self.contexts.pop())

    @api
    def cuCtxGetDevice(self):
        return real.CUdevice(self.device)

    @api
    def cuStreamCreate(self, flags):
        self.require(flags == real.CUstream_flags.CU_STREAM_NON_BLOCKING, "it would wait for the default stream")
        self.streams[handle := next(self._handles)] = self.device, deque()
        return real.CUstream(handle)

    @api
    def cuStreamDestroy(self, stream):
        self.require(not any(work.pointers for work in self.streams.pop(int(stream))[1]), "work was left in a stream")

    @api
    def cuStreamSynchronize(self, stream):
        while queue := self.streams[stream][1]:
            queue.popleft().run()

    @api
    def cuEventCreate(self, flags):
        self.events[handle := next(self._handles)] = None
        return real.CUevent(handle)

    @api
    def cuEventDestroy(self, event):
        del self.events[int(event)]

    @api
    def cuEventRecord(self, event, stream):
        self.events[int(event)] = stream, (passed := [])
        self.queue(stream, lambda: passed.append(True))

    def cuEventSynchronize(self, event):
        self.before_wait(self.events[int(event)][0])
        return self._wait(event)

    @api
    def cuMemAlloc(self, size):
        if size > self.largest_block:
            raise MemoryError
        return real.CUdeviceptr(self._allocate(self.device, size))

    @api
    def cuMemAllocHost(self, size):
        return self._allocate(PINNED, size)

    @api
    def cuMemFree(self, pointer):
        self._free(self.device, pointer)

    @api
    def cuMemFreeHost(self, pointer):
        self._free(PINNED, pointer)

    @api
    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.uploads.append((size, stream, self.find(source, size) is not None))
        self._copy(target, source, size, stream, on_device=[target])

    @api
    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.downloads.append(size)
        self._copy(target, source, size, stream, on_device=[source])

    @api
    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self._copy(target, source, size, stream, on_device=[target, source])

    def _until(self, event):
        stream, passed = self.events[int(event)]
        while not passed:
            self.streams[stream][1].popleft().run()

    _until.__name__ = "cuEventSynchronize"
    _wait = api(_until)

    def _copy(self, target, source, size, stream, on_device):
        for pointer in on_device:
            self.view(pointer, size, np.uint8, self.device)
        self.queue(stream, lambda: ctypes.memmove(target, source, size), target, source)

    def _allocate(self, place, size):
        self.require(size > 0 and self.contexts, "an empty block, or no context")
        memory = np.full(size + 256, 255, np.uint8)
        self.blocks[pointer := -(-memory.ctypes.data // 256) * 256] = Block(place, size, memory)
        return pointer

    def _free(self, place, pointer):
        self.require(self.contexts and self.blocks[pointer].place == place, "freed in the wrong context")
        self.require(not self.pending(pointer), "freed while queued work needs it")
        del self.blocks[pointer]
