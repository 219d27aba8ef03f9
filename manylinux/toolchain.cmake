# Points CMake at the compiler and the libraries that manylinux/build has installed.

set(work $ENV{TOWLINE_WHEEL_WORK})
set(tools $ENV{TOWLINE_WHEEL_TOOLS})

set(CMAKE_CXX_COMPILER ${tools}/bin/x86_64-conda-linux-gnu-g++)
set(CMAKE_CXX_COMPILER_LAUNCHER ccache)
# The tests and the benchmarks are built at this level too.
set(CMAKE_CXX_FLAGS_RELEASE "-O2" CACHE STRING "")
# Each section can be dropped if it is unused, which matters when every extension embeds OpenSSL.
set(CMAKE_CXX_FLAGS_INIT "-ffunction-sections -fdata-sections")
string(APPEND CMAKE_CXX_FLAGS_INIT " -isystem ${work}/include -DTOWLINE_BUNDLED_OPENSSL")
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)
string(APPEND CMAKE_CXX_FLAGS_INIT " -ffile-prefix-map=${root}=.")
# The headers of glibc 2.28 predate these two constants of the kernel's interface.
string(APPEND CMAKE_CXX_FLAGS_INIT " -DF_SEAL_FUTURE_WRITE=0x10 -DSYS_pidfd_open=434")
set(CMAKE_EXE_LINKER_FLAGS_INIT "-L${work}/link -Wl,--gc-sections,--exclude-libs=ALL")
set(CMAKE_MODULE_LINKER_FLAGS_INIT ${CMAKE_EXE_LINKER_FLAGS_INIT})
set(CMAKE_SKIP_RPATH ON)

set(CMAKE_PREFIX_PATH ${work}/libraries /usr/lib/x86_64-linux-gnu/cmake)
set(CUDAToolkit_ROOT ${tools})
set(NCCL_INCLUDE_DIR ${work}/include CACHE PATH "")
set(OPENSSL_USE_STATIC_LIBS ON)
set(TOWLINE_CUDA ON CACHE STRING "")
