"""Kernels for the processor, compiled through LLVM."""
