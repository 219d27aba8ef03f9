towline_library(pool
  SOURCES pool/directory.cpp pool/node.cpp pool/pool.cpp
  PUBLIC towline::transport)

towline_library(offload
  SOURCES offload/blocks.cpp offload/slot_ring.cpp
  PUBLIC towline::transport)

towline_library(vae
  SOURCES vae/exchange.cpp vae/plan.cpp
  PUBLIC towline::transport)

if(TOWLINE_TORCH)
  towline_library(engine
    SOURCES launch.cpp model_state.cpp offload/streamer.cpp vae/band.cpp vae/decode.cpp
            vae/pixels.cpp
    PUBLIC towline::offload towline::pool towline::tensor towline::vae)
  target_precompile_headers(towline_engine REUSE_FROM towline_tensor)
endif()
