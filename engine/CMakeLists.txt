towline_library(pool
  SOURCES pool/directory/directory.cpp pool/directory/etcd.cpp pool/directory/http.cpp
          pool/directory/key_table.cpp pool/directory/lease_keeper.cpp
          pool/directory/pool_address.cpp pool/directory/remote_table.cpp pool/assembly.cpp
          pool/client.cpp pool/draft.cpp pool/fetcher.cpp pool/metrics.cpp pool/mirror.cpp
          pool/monitor.cpp pool/node.cpp
          pool/pinned_weights.cpp pool/plan_cache.cpp pool/pool.cpp pool/publish.cpp pool/record.cpp
          pool/roster.cpp pool/routine.cpp pool/shelf.cpp pool/spread.cpp
          pool/store/depot.cpp pool/store/heap.cpp pool/store/store.cpp pool/sweeper.cpp
          pool/version_layout.cpp file_source.cpp source.cpp
  HEADERS pool/monitor.hpp pool/node.hpp pool/options.hpp pool/pool.hpp pool/version_info.hpp
          pool/weights.hpp file_source.hpp source.hpp
  PUBLIC towline::transport
  PRIVATE OpenSSL::Crypto
  BUILD_ONLY Boost::headers nlohmann_json::nlohmann_json)

towline_library(kv
  SOURCES kv/cache.cpp kv/geometry.cpp kv/offer_book.cpp kv/pull_job.cpp kv/ticket.cpp
  HEADERS kv/cache.hpp
  PUBLIC towline::transport
  PRIVATE towline::pool
  BUILD_ONLY Boost::headers)

towline_library(guard
  SOURCES model/ledger.cpp model/model_guard.cpp
  HEADERS model/ledger.hpp model/model_guard.hpp
  PUBLIC towline::transport)

towline_library(offload
  SOURCES offload/block_store.cpp offload/blocks.cpp offload/budget.cpp offload/forecast.cpp
          offload/sharded_store.cpp offload/slot_ring.cpp offload/stopwatch.cpp offload/timeline.cpp
          offload/work_queue.cpp
  HEADERS offload/block_stats.hpp offload/blocks.hpp offload/work_queue.hpp
  PUBLIC towline::transport
  BUILD_ONLY Boost::headers nlohmann_json::nlohmann_json)

towline_library(vae
  SOURCES vae/exchange.cpp vae/plan.cpp
  HEADERS vae/plan.hpp
  PUBLIC towline::transport)

if(TOWLINE_TORCH)
  towline_library(engine TORCH
    SOURCES launch.cpp model/formula.cpp model/guard_of.cpp model/recorded_source.cpp
            model/source_checks.cpp model_state.cpp
            offload/backward.cpp offload/deferred_linear.cpp
            offload/initializer.cpp offload/origin.cpp offload/partition.cpp
            offload/placed_weights.cpp offload/streamer.cpp reload/intake.cpp
            reload/layers.cpp reload/load_into.cpp reload/reloader.cpp
            vae/band.cpp vae/decode.cpp vae/fingerprint.cpp vae/pixels.cpp
    HEADERS launch.hpp model/formula.hpp model/recorded_source.hpp model_state.hpp module.hpp
            offload/deferred_linear.hpp
            offload/initializer.hpp offload/options.hpp offload/streamer.hpp reload/load_into.hpp
            reload/options.hpp reload/reloader.hpp vae/band.hpp vae/decode.hpp
            vae/fingerprint.hpp
    PUBLIC towline::guard towline::kv towline::offload towline::pool towline::tensor towline::vae)
  target_precompile_headers(towline_engine REUSE_FROM towline_tensor)
endif()
