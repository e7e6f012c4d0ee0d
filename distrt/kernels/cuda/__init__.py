"""NVIDIA GPUs, through CuPy: cuBLAS for products and fused kernels for what lies between."""
