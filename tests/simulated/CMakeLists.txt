add_library(host_device STATIC address_space.cpp graph.cpp host_device.cpp)
target_include_directories(host_device PUBLIC ..)
target_link_libraries(host_device PUBLIC towline::storage)

add_subdirectory(fabric)

# A test loads these libraries in place of NVIDIA's, or beside PyTorch's.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulated)
add_custom_target(stand_ins)

# Only `efa_test` links this one, in place of libfabric.
add_library(stand_in_efa SHARED efa.cpp)
target_include_directories(stand_in_efa PRIVATE ..)
target_include_directories(stand_in_efa SYSTEM PRIVATE ${LIBFABRIC_INCLUDE_DIR})
target_compile_options(stand_in_efa PRIVATE -O0)
set_target_properties(stand_in_efa PROPERTIES OUTPUT_NAME fabric SUFFIX .so.1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulated/efa)

if(TOWLINE_HAS_CUDA)
  add_library(stand_in_driver SHARED driver.cpp virtual_memory.cpp)
  target_include_directories(stand_in_driver SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(stand_in_driver PRIVATE host_device)
  set_target_properties(stand_in_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1)
  add_dependencies(stand_ins stand_in_driver)
endif()

if(TOWLINE_HAS_NCCL)
  add_library(stand_in_nccl SHARED nccl.cpp)
  target_include_directories(stand_in_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_include_directories(stand_in_nccl PRIVATE ..)
  target_link_libraries(stand_in_nccl PRIVATE stand_in_driver)
  set_target_properties(stand_in_nccl PROPERTIES OUTPUT_NAME nccl SUFFIX .so.2)
  add_dependencies(stand_ins stand_in_nccl)
endif()

if(TOWLINE_TORCH)
  add_library(torch_streams MODULE torch_streams.cpp)
  target_link_libraries(torch_streams PRIVATE LibTorch::cpu)
endif()

if(TOWLINE_TORCH AND TOWLINE_HAS_CUDA)
  add_library(torch_hooks MODULE torch_hooks.cpp)
  target_link_libraries(torch_hooks PRIVATE LibTorch::cpu stand_in_driver)
endif()
