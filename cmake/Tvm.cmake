# Finds tvm-ffi among the Python packages of the build environment.
find_package(Python COMPONENTS Interpreter REQUIRED)

function(tirx_sync_find_python_package variable package)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder
    OUTPUT_STRIP_TRAILING_WHITESPACE
    RESULT_VARIABLE failed
    ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} cannot find ${package}: pip install apache-tvm==0.27.*")
  endif()
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

tirx_sync_find_python_package(TVM_FFI_DIR tvm_ffi)

find_package(tvm_ffi CONFIG REQUIRED PATHS "${TVM_FFI_DIR}/share/cmake/tvm_ffi" NO_DEFAULT_PATH)
