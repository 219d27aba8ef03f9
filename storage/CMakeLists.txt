towline_library(storage
  SOURCES
    layout/adjacent.cpp
    layout/box.cpp
    layout/chunk.cpp
    layout/copy.cpp
    layout/copy_queue.cpp
    layout/dtype.cpp
    layout/layout.cpp
    layout/packing.cpp
    layout/plan.cpp
    layout/planner.cpp
    layout/recipe.cpp
    layout/safetensors_header.cpp
    layout/safetensors_load.cpp
    layout/safetensors_save.cpp
    layout/tensor_set.cpp
    layout/view.cpp
    memory/allocation.cpp
    memory/checksum.cpp
    memory/memory.cpp
    memory/pinned_ring.cpp
    memory/region.cpp
    memory/registration_cache.cpp
  PUBLIC towline::common
  PRIVATE nlohmann_json::nlohmann_json)
target_include_directories(towline_storage SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
add_subdirectory(cuda)

if(TOWLINE_TORCH)
  towline_library(tensor
    SOURCES
      tensor/arena.cpp
      tensor/borrow.cpp
      tensor/cat.cpp
      tensor/devices.cpp
      tensor/movable_storage.cpp
      tensor/placement.cpp
      tensor/recent_layout.cpp
      tensor/residency.cpp
      tensor/storages.cpp
      tensor/tensors.cpp
    PUBLIC towline::storage LibTorch::cpu
    PRIVATE Boost::headers ${CMAKE_DL_LIBS})
  target_precompile_headers(towline_tensor PRIVATE <ATen/core/Tensor.h>)
endif()
