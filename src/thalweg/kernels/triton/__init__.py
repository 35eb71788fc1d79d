"""Traced programs as Triton kernels."""
