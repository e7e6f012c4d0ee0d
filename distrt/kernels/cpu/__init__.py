"""BLAS and numba kernels."""
