"""TensorRT's runtime, on the fake driver. A plan is the ONNX graph and its profile, and ONNX Runtime computes it."""

import threading
import weakref
from functools import lru_cache, wraps

import numpy as np
import onnx
import tensorrt_rtx as real

from cattctl.engine.backends import tensorrt_cache
from cattctl.exporting.candidates import for_tensorrt
from cattctl.exporting.convert import Onnx

TYPES = {onnx.TensorProto.UINT8: real.uint8, onnx.TensorProto.FLOAT: real.float32, onnx.TensorProto.INT64: real.int64}


@lru_cache(16)
def computed(graph):
    model = onnx.load_from_string(graph)
    return model.graph, for_tensorrt(Onnx(model)).runner


def with_weights_inside(graph, weights):
    """Return the graph as a plan holds it."""
    apart = Onnx(onnx.load_from_string(graph), weights)
    for tensor in apart.model.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(apart.array(tensor), tensor.name))
    return apart.model.SerializeToString()


class Module:
    """What `import tensorrt` gives. The builder is left out: the real one is tested."""

    __version__, nptype, ILogger = "11.1.0", staticmethod(real.nptype), real.ILogger
    TensorIOMode, ExecutionContextAllocationStrategy = real.TensorIOMode, real.ExecutionContextAllocationStrategy

    def __init__(self, driver):
        self.__name__, self.driver, self.built, self.launches = "tensorrt", driver, [], []
        self.alive = weakref.WeakSet()
        self.distort = lambda graph, outputs: outputs
        self.library = tensorrt_cache.Tensorrt(self)
        self.library.build = self.build

    def build(self, graph, weights, rows, device):
        self.driver.require(self.driver.device == device.index, "built on another GPU")
        self.built.append(rows)
        if weights is not None:
            graph = with_weights_inside(graph, weights)
        return b"%s %d " % (self.__version__.encode(), rows.most) + graph

    def Runtime(self, logger):
        return Runtime(self)

    def refuse(self, message, result=False):
        self.library.logger.log(real.ILogger.ERROR, message)
        self.library.logger.log(real.ILogger.ERROR, "an error that only follows from it")
        return result


def fallible(failure):
    def decorate(method):
        @wraps(method)
        def call(self, *arguments):
            self.driver.require(self.driver.device == self.device, "used in another context")
            if self.driver.fails(method.__name__):
                return self.trt.refuse(f"{method.__name__} went wrong", failure)
            self.driver.require(self.in_use.acquire(blocking=False), "used by two threads at once")
            try:
                return method(self, *arguments)
            finally:
                self.in_use.release()

        return call

    return decorate


class Object:
    def __init__(self, trt):
        self.trt, self.driver, self.device, self.in_use = trt, trt.driver, trt.driver.device, threading.Lock()
        trt.alive.add(self)


class Runtime(Object):
    @fallible(None)
    def deserialize_cuda_engine(self, plan):
        version, most, graph = plan.split(b" ", 2)
        self.driver.require(version.decode() == self.trt.__version__, "given a stale plan")
        return ICudaEngine(self.trt, int(most), graph)


class ICudaEngine(Object):
    def __init__(self, trt, most, graph):
        super().__init__(trt)
        self._most, (self._graph, self._run) = most, computed(graph)
        self._tensors = {value.name: value.type.tensor_type for value in (*self._graph.output, *self._graph.input)}

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_dtype(self, name):
        return TYPES[self._tensors[name].elem_type]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name == self._graph.input[0].name else real.TensorIOMode.OUTPUT

    @fallible(None)
    def create_execution_context(self, strategy):
        self.driver.require(strategy == real.ExecutionContextAllocationStrategy.USER_MANAGED, "memory for 200,000")
        return IExecutionContext(self)


class IExecutionContext(Object):
    def __init__(self, engine):
        super().__init__(engine.trt)
        self._engine, self._rows, self._needed, self._scratch, self._addresses = engine, None, None, (0, 0), {}
        self._queued = []

    @fallible(False)
    def set_input_shape(self, name, shape):
        self.driver.require(not self._queued, "reshaped under a queued batch")
        if shape[1:] != self._shape(name)[1:] or not 1 <= shape[0] <= self._engine._most:
            return self.trt.refuse("Set dimension is outside the optimization profile")
        self._rows, self._needed = shape[0], None
        return True

    @fallible(0)
    def update_device_memory_size_for_shapes(self):
        self._needed = 4 * int(np.prod(self._shape(self._engine._graph.input[0].name)))
        return self._needed

    def set_device_memory(self, memory, size):
        self.driver.view(memory, size, np.uint8, self.device)
        self._scratch = memory, size

    @fallible(real.Dims([-1]))
    def get_tensor_shape(self, name):
        return real.Dims(self._shape(name))

    @fallible(False)
    def set_tensor_address(self, name, memory):
        self.driver.require(memory % 256 == 0, "an address that is not aligned")
        self._addresses[name] = memory
        return True

    @fallible(False)
    def execute_async_v3(self, stream_handle):
        driver, engine = self.driver, self._engine
        if self._needed is None:
            return self.trt.refuse("The memory for these shapes was not worked out")
        driver.require(self._scratch[1] >= self._needed, "too little device memory")
        driver.require(set(self._queued) <= {stream_handle}, "one context on two streams")
        places = {name: self._addresses.pop(name) for name in engine._tensors}  # none may be left from the last batch
        tensors = {
            name: (places[name], self._shape(name), real.nptype(engine.get_tensor_dtype(name)), self.device)
            for name in places
        }
        source, scratch = tensors.pop(engine._graph.input[0].name), self._scratch
        driver.require(not driver.pending(source[0]), "its input is still being copied, on another stream")

        def run():
            driver.view(*scratch, np.uint8, self.device)[:] = 255
            for name, values in self.trt.distort(engine._graph, engine._run(driver.view(*source))).items():
                driver.view(*tensors[name])[...] = values
            self._queued.pop()

        self._queued.append(stream_handle)
        self.trt.launches.append((self.device, stream_handle, self._rows))
        driver.queue(stream_handle, run, scratch[0], *places.values())
        return True

    def _shape(self, name):
        return tuple(side.dim_value or self._rows or -1 for side in self._engine._tensors[name].shape.dim)
