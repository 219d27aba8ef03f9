# Points CMake at the compiler and the libraries that manylinux/build has installed.

set(work $ENV{TOWLINE_WHEEL_WORK})
set(tools $ENV{TOWLINE_WHEEL_TOOLS})
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)

set(CMAKE_CXX_COMPILER ${tools}/bin/x86_64-conda-linux-gnu-g++)
set(CMAKE_CXX_COMPILER_LAUNCHER ccache)

string(JOIN " " compiling
  -isystem ${work}/include -include ${CMAKE_CURRENT_LIST_DIR}/monotonic_waits.hpp
  -ffile-prefix-map=${root}=. -DTOWLINE_BUNDLED_OPENSSL
  # The headers of glibc 2.28 predate these two constants of the kernel's interface.
  -DF_SEAL_FUTURE_WRITE=0x10 -DSYS_pidfd_open=434
  # The linker drops each function that is unused.
  -ffunction-sections -fdata-sections)
set(linking "-L${work}/link -Wl,--gc-sections,--exclude-libs=ALL")
# These are forced, so that a change here reaches a build folder that exists already.
set(CMAKE_CXX_FLAGS ${compiling} CACHE STRING "" FORCE)
set(CMAKE_EXE_LINKER_FLAGS ${linking} CACHE STRING "" FORCE)
set(CMAKE_MODULE_LINKER_FLAGS ${linking} CACHE STRING "" FORCE)
# The tests and the benchmarks are built at this level too.
set(CMAKE_CXX_FLAGS_RELEASE -O2 CACHE STRING "" FORCE)
set(CMAKE_CXX_STANDARD_LIBRARIES -ldl CACHE STRING "" FORCE)
set(CMAKE_SKIP_RPATH ON)

set(CMAKE_PREFIX_PATH ${work}/libraries /usr/lib/x86_64-linux-gnu/cmake)
set(CUDAToolkit_ROOT ${tools})
set(NCCL_INCLUDE_DIR ${work}/include CACHE PATH "")
set(OPENSSL_USE_STATIC_LIBS ON)
set(TOWLINE_CUDA ON CACHE STRING "")
