if(NOT TOWLINE_HAS_CUDA)
  target_sources(towline_storage PRIVATE absent.cpp)
  return()
endif()

set(TOWLINE_CUDA_ARCHITECTURES 80 90 CACHE STRING
    "The GPUs to compile for, oldest first. Later ones compile the kernel as they load it.")
foreach(architecture ${TOWLINE_CUDA_ARCHITECTURES})
  list(APPEND targets -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
list(GET TOWLINE_CUDA_ARCHITECTURES 0 oldest)

# The kernel is embedded as data, so that nothing links to CUDA's runtime or needs its driver to start.
add_custom_command(
  OUTPUT scatter_image.hpp
  BYPRODUCTS scatter.fatbin
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --fatbin --no-compress --std=c++20 --Werror=all-warnings
          -ccbin=${CMAKE_CXX_COMPILER} -I${TOWLINE_INCLUDE_DIR} ${targets}
          -gencode=arch=compute_${oldest},code=compute_${oldest}
          -o scatter.fatbin ${CMAKE_CURRENT_SOURCE_DIR}/scatter.cu
  COMMAND ${CUDAToolkit_BIN_DIR}/bin2c --const --static --type longlong --name kScatterImage
          scatter.fatbin > scatter_image.hpp
  DEPENDS scatter.cu scatter.hpp ../memory/run.hpp
  VERBATIM)
add_custom_target(towline_kernel DEPENDS scatter_image.hpp)
add_dependencies(towline_storage towline_kernel)

target_sources(towline_storage PRIVATE
  buffers.cpp cuda.cpp driver.cpp gpu.cpp gpu_stream.cpp launcher.cpp)
target_include_directories(towline_storage SYSTEM PRIVATE
  ${CUDAToolkit_INCLUDE_DIRS} ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(towline_storage PRIVATE ${CMAKE_DL_LIBS})
