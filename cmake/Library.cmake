# Adds a shared library that tvm_ffi.load_module opens, and installs it into the Python package.
function(tirx_sync_add_library name)
  add_library(${name} MODULE ${ARGN})
  target_compile_features(${name} PRIVATE cxx_std_20)
  target_compile_options(${name} PRIVATE -Wall -Wextra)
  # Clang warns of each loop that a pragma lets it vectorize and that it cannot, such as a sine's.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  # Python has loaded the libraries that it links to by then, so it needs no search path.
  target_link_libraries(${name} PRIVATE tvm_ffi::header tvm_ffi::shared)
  set_target_properties(
    ${name} PROPERTIES
    CXX_EXTENSIONS OFF
    CXX_SCAN_FOR_MODULES OFF
    CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON
    SKIP_BUILD_RPATH ON
    SUFFIX .so)
  install(TARGETS ${name} LIBRARY DESTINATION tirx_sync/sim/lib)
endfunction()
