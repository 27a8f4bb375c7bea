"""Scoring inside a program that already uses pycuda: python examples/share_pycuda_context.py model.catt slide.svs

NOT RUN: it follows pycuda's and NVIDIA's documentation, and has never been run on a GPU.
It needs `pip install ".[tensorrt,pycuda]"`, and is fastest with a bundle exported with `--target tensorrt`.
"""

import sys

import pycuda.driver as cuda

from cattctl import Engine

model, slide = sys.argv[1:]

cuda.init()
context = cuda.Device(0).make_context()
try:
    stream = cuda.Stream()
    # The engine runs on this stream. Close it before the stream or the context goes.
    with Engine(model, device="cuda:0", cuda_context=context, cuda_stream=stream) as engine:
        print(engine.infer(slide).to_dict())
finally:
    context.pop()
