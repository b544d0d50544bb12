"""From CUDA source to PTX, a cubin and a GPU: NVIDIA's compilers and driver."""
