"""Kernels for OpenCL devices."""
