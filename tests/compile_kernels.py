"""Compile what each launcher would launch, for a GPU that need not be here: python -m tests.compile_kernels 90."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from cattctl.kernels import blocks, causal_attention, entry_attention, variance_modulation

TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.int64: "*i64"}
compiled = []


def compile_instead(kernel, *arguments, grid, warmup, **constants):
    """As on a GPU, an integer that is 1 becomes a constant, unless the kernel says otherwise."""
    given = dict(zip(kernel.params, arguments, strict=False))
    constants |= {
        p.name: 1 for p, value in given.items() if type(value) is int and value == 1 and not p.do_not_specialize
    }
    types = {p.name: TYPES[value.dtype] if torch.is_tensor(value) else "i32" for p, value in given.items()}
    signature = {name: "constexpr" if name in constants else types[name] for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    binary = triton.compile(source, target=GPUTarget("cuda", int(sys.argv[1]), 32))
    compiled.append((kernel.__name__, len(binary.asm["cubin"]), binary.metadata.shared))


def launch_all(dtype, size):
    """Every size that is not a block's is `size`."""

    def new(*shape):
        return torch.empty(shape, dtype=dtype)

    for entries in (0, *blocks.ENTRIES):
        dictionary = causal_attention.Dictionary(new(size, size, entries), new(size, entries, size * size))
        inputs = new(size, size, 128), new(size, size, 128), new(size, size, size * size)
        causal_attention.fused(*inputs, dictionary if entries else None)
    for entries in blocks.ENTRIES:
        entry_attention.fused(new(size, 512), new(size, entries, 512), new(size, entries), new(size, entries, size))
    for released in (False, True):
        variance_modulation.fused(new(size, size, 13, 768), new(12, size, 768), released)


if __name__ == "__main__":
    triton.JITFunction.run = compile_instead
    launch_all(torch.float32, size=1)
    launch_all(torch.float16, size=2)
    print(json.dumps(compiled))
