"""What the CPU kernels are written with: numba, vector types, threads and BLAS."""
