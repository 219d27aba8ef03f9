if(NOT TOWLINE_HAS_CUDA)
  target_sources(towline_storage PRIVATE absent.cpp)
  return()
endif()

set(TOWLINE_CUDA_ARCHITECTURES "" CACHE STRING
    "The GPUs to compile for, such as 80;90. By default, all that the toolkit supports.")
# Code for a major architecture runs on all of its GPUs, and later ones compile the PTX.
set(targets --gpu-architecture=all-major)
if(TOWLINE_CUDA_ARCHITECTURES)
  list(GET TOWLINE_CUDA_ARCHITECTURES 0 oldest)
  set(targets -gencode=arch=compute_${oldest},code=compute_${oldest})
  foreach(architecture ${TOWLINE_CUDA_ARCHITECTURES})
    list(APPEND targets -gencode=arch=compute_${architecture},code=sm_${architecture})
  endforeach()
endif()

find_program(BIN2C_EXECUTABLE bin2c HINTS ${CUDAToolkit_BIN_DIR} REQUIRED)

# The kernels are embedded as data, so that nothing links to CUDA's runtime or needs its driver to start.
add_custom_command(
  OUTPUT kernel_image.hpp
  BYPRODUCTS kernels.fatbin
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --fatbin --no-compress --std=c++20 --Werror=all-warnings
          -ccbin=${CMAKE_CXX_COMPILER} -I${TOWLINE_INCLUDE_DIR} ${targets}
          --threads=0 -Wno-deprecated-gpu-targets
          -o kernels.fatbin ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu
  COMMAND ${BIN2C_EXECUTABLE} --const --static --type longlong --name kKernelImage
          kernels.fatbin > kernel_image.hpp
  DEPENDS kernels.cu scatter.hpp sum.hpp ../memory/reduce_elements.hpp ../memory/reduction.hpp
          ../memory/run.hpp ../memory/change.hpp ../memory/change_elements.hpp
  VERBATIM)
add_custom_target(towline_kernel DEPENDS kernel_image.hpp)
add_dependencies(towline_storage towline_kernel)

target_sources(towline_storage PRIVATE
  adopted_buffers.cpp cuda.cpp driver.cpp gpu.cpp gpu_stream.cpp kernel_launcher.cpp
  virtual_memory.cpp)
target_include_directories(towline_storage SYSTEM PRIVATE
  ${CUDAToolkit_INCLUDE_DIRS} ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(towline_storage PRIVATE ${CMAKE_DL_LIBS})
