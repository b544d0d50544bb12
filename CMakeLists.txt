cmake_minimum_required(VERSION 3.21)
project(tirx_sync LANGUAGES CXX)

option(TIRX_SYNC_SANITIZE "Build the simulator with AddressSanitizer and UBSan" OFF)
option(TIRX_SYNC_BUILD_PEERS "Build the CUDA C++ that the benchmarks compare with; needs nvcc" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(cmake/Tvm.cmake)
include(cmake/Library.cmake)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cc)
list(FILTER core_sources EXCLUDE REGEX "/src/bindings/tvm/[^/]*$")
tirx_sync_add_library(tirx_sync_sim ${core_sources})
find_package(Threads REQUIRED)
target_link_libraries(tirx_sync_sim PRIVATE Threads::Threads)
# As one unit, the race detector compiles faster and its hot path is inlined across its files.
file(GLOB_RECURSE race_sources src/analysis/race/*.cc)
set_source_files_properties(${race_sources} PROPERTIES UNITY_GROUP race)
set_target_properties(tirx_sync_sim PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_precompile_headers(
  tirx_sync_sim PRIVATE
  <algorithm> <array> <deque> <functional> <map> <memory> <optional> <set> <span> <string>
  <unordered_map> <utility> <vector>)
# The bindings are large and never hot.
file(GLOB ffi_sources src/bindings/ffi/*.cc)
set_source_files_properties(${ffi_sources} PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
# The simulated arithmetic must round exactly as it is written.
target_compile_options(tirx_sync_sim PRIVATE -ffp-contract=off -fno-math-errno -fno-trapping-math)
if(TIRX_SYNC_SANITIZE)
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(tirx_sync_sim PRIVATE ${sanitize} -O1 -g1 -fno-omit-frame-pointer)
  target_compile_definitions(tirx_sync_sim PRIVATE _GLIBCXX_ASSERTIONS)
  target_link_options(tirx_sync_sim PRIVATE ${sanitize})
endif()

file(GLOB shim_sources CONFIGURE_DEPENDS src/bindings/tvm/*.cc)
tirx_sync_add_library(tirx_sync_shim ${shim_sources})

if(TIRX_SYNC_BUILD_PEERS)
  add_subdirectory(benchmarks/peers)
endif()
