"""The convolution on the fused CUDA kernels of csrc/cuda/conv."""
