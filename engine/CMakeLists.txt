towline_library(pool
  SOURCES pool/directory.cpp pool/node.cpp pool/pool.cpp
  PUBLIC towline::transport)

towline_library(offload
  SOURCES offload/block_store.cpp offload/blocks.cpp offload/budget.cpp offload/forecast.cpp
          offload/sharded_store.cpp offload/slot_ring.cpp offload/stopwatch.cpp offload/timeline.cpp
          offload/work_queue.cpp
  PUBLIC towline::transport
  PRIVATE Boost::headers nlohmann_json::nlohmann_json)

towline_library(vae
  SOURCES vae/exchange.cpp vae/plan.cpp
  PUBLIC towline::transport)

if(TOWLINE_TORCH)
  towline_library(engine
    SOURCES launch.cpp model_state.cpp offload/backward.cpp offload/deferred_linear.cpp
            offload/initializer.cpp offload/origin.cpp offload/partition.cpp
            offload/placed_weights.cpp offload/streamer.cpp vae/band.cpp vae/decode.cpp
            vae/pixels.cpp
    PUBLIC towline::offload towline::pool towline::tensor towline::vae)
  target_precompile_headers(towline_engine REUSE_FROM towline_tensor)
endif()
