# Finds a LibTorch archive or a PyTorch package, and makes LibTorch::cpu and LibTorch::python.
#
# It looks in LibTorch_ROOT, in CMAKE_PREFIX_PATH, and in the Python that the build uses or else the
# checkout's .venv or the one on PATH. PyTorch's own CMake package is not used, because that of a
# CUDA build refuses to load without a CUDA toolkit.

set(hints)
foreach(python ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/.venv/bin/python python3)
  execute_process(
    COMMAND ${python} -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  list(APPEND hints ${found})
endforeach()

find_path(LibTorch_HOME include/torch/csrc/api/include/torch/version.h NO_DEFAULT_PATH NO_CACHE
          PATHS ${LibTorch_ROOT} ${CMAKE_PREFIX_PATH} ${hints})
set(api_include ${LibTorch_HOME}/include/torch/csrc/api/include)
if(LibTorch_HOME)
  foreach(library torch_cpu c10 torch_python)
    find_library(LibTorch_${library} ${library} PATHS ${LibTorch_HOME}/lib NO_DEFAULT_PATH NO_CACHE)
  endforeach()
  file(READ ${LibTorch_HOME}/share/cmake/Torch/TorchConfigVersion.cmake version_file)
  string(REGEX MATCH "PACKAGE_VERSION \"([0-9.]+)" _ "${version_file}")
  set(LibTorch_VERSION ${CMAKE_MATCH_1})
  # What is built for one release, such as 2.16, fits all of its patch versions and no other release.
  string(REGEX MATCH "^[0-9]+\\.[0-9]+" LibTorch_RELEASE "${LibTorch_VERSION}")
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  LibTorch
  REQUIRED_VARS LibTorch_HOME LibTorch_torch_cpu LibTorch_c10
  VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE
    "Pass -DLibTorch_ROOT=<unpacked LibTorch>, install PyTorch, or pass -DTOWLINE_TORCH=OFF.")

if(LibTorch_FOUND AND NOT TARGET LibTorch::cpu)
  add_library(LibTorch::cpu INTERFACE IMPORTED)
  target_include_directories(LibTorch::cpu INTERFACE ${LibTorch_HOME}/include ${api_include})
  target_link_libraries(LibTorch::cpu INTERFACE ${LibTorch_torch_cpu} ${LibTorch_c10})
  # A wheel's libraries find their own dependencies at run time, where the linker cannot.
  target_link_options(LibTorch::cpu INTERFACE LINKER:--allow-shlib-undefined)
  add_library(LibTorch::python INTERFACE IMPORTED)
  target_link_libraries(LibTorch::python INTERFACE ${LibTorch_torch_python} LibTorch::cpu)
endif()
