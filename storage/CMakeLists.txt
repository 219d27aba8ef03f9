towline_library(storage
  SOURCES
    layout/adjacent.cpp
    layout/box.cpp
    layout/chunk.cpp
    layout/copy.cpp
    layout/copy_queue.cpp
    layout/dtype.cpp
    layout/files/carried_files.cpp
    layout/files/checkpoint.cpp
    layout/files/checkpoint_names.cpp
    layout/files/checkpoint_writer.cpp
    layout/files/read_plan.cpp
    layout/files/row_major_stream.cpp
    layout/files/safetensors.cpp
    layout/files/safetensors_header.cpp
    layout/files/shard_file.cpp
    layout/files/target_folder.cpp
    layout/joined_shards.cpp
    layout/layout.cpp
    layout/overlap.cpp
    layout/packing.cpp
    layout/pinned_mapping.cpp
    layout/plan.cpp
    layout/plan_cache.cpp
    layout/planner.cpp
    layout/recipe.cpp
    layout/ring_pipeline.cpp
    layout/strided_copy.cpp
    layout/tensor_set.cpp
    layout/transpose.cpp
    layout/view.cpp
    memory/allocation.cpp
    memory/bulk_copier.cpp
    memory/checksum.cpp
    memory/memory.cpp
    memory/pinned_ring.cpp
    memory/region.cpp
    memory/registration_cache.cpp
    memory/sealed_file.cpp
  HEADERS
    cuda/cuda.hpp
    layout/adjacent.hpp
    layout/checkpoint.hpp
    layout/dtype.hpp
    layout/layout.hpp
    layout/packing.hpp
    layout/plan.hpp
    layout/recipe.hpp
    layout/safetensors.hpp
    layout/tensor_set.hpp
    layout/view.hpp
    memory/allocation.hpp
    memory/device.hpp
    memory/memory.hpp
    memory/reduction.hpp
    memory/region.hpp
    memory/run.hpp
  PUBLIC towline::common
  BUILD_ONLY nlohmann_json::nlohmann_json)
target_include_directories(towline_storage SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
add_subdirectory(cuda)

if(TOWLINE_TORCH)
  towline_library(tensor TORCH
    SOURCES
      tensor/arena.cpp
      tensor/borrow.cpp
      tensor/cat.cpp
      tensor/device_write_detector.cpp
      tensor/devices.cpp
      tensor/movable_storage.cpp
      tensor/placement.cpp
      tensor/residency.cpp
      tensor/storages.cpp
      tensor/tensor_state.cpp
      tensor/tensors.cpp
      tensor/torch_internals.cpp
    HEADERS
      tensor/arena.hpp
      tensor/borrow.hpp
      tensor/cat.hpp
      tensor/devices.hpp
      tensor/tensors.hpp
    PUBLIC towline::storage LibTorch::cpu
    PRIVATE ${CMAKE_DL_LIBS})
  target_precompile_headers(towline_tensor PRIVATE <ATen/core/Tensor.h>)
endif()
