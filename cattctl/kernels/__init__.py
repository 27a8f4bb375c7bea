"""Triton kernels for inference, each beside its PyTorch reference. They read fp32 or fp16, and work in float32."""
