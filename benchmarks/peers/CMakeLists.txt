# The CUDA C++ that the benchmarks time beside this package. The top-level option
# TIRX_SYNC_BUILD_PEERS builds it, and so does configuring this folder alone.
cmake_minimum_required(VERSION 3.25)
project(tirx_sync_peers LANGUAGES NONE)

set(CMAKE_CUDA_ARCHITECTURES 90 CACHE STRING "GPUs to build the peers for")
enable_language(CUDA)

add_library(tirx_sync_peers MODULE chain.cu grid.cu)
target_compile_options(tirx_sync_peers PRIVATE -std=c++20 -Xcompiler=-Wall,-Wextra)
