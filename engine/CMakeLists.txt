towline_library(pool
  SOURCES
    base/job_pool.cpp
    base/peer_cache.cpp
    base/periodic_task.cpp
    base/pool_format.cpp
    base/quota.cpp
    file_source.cpp
    pool/client/assembly.cpp
    pool/client/bounce_transfer.cpp
    pool/client/client.cpp
    pool/client/draft.cpp
    pool/client/fetcher.cpp
    pool/client/hand_over.cpp
    pool/client/pinned_shares.cpp
    pool/client/mirror.cpp
    pool/client/pinned_weights.cpp
    pool/client/pool.cpp
    pool/client/publish.cpp
    pool/client/share_locator.cpp
    pool/directory/directory.cpp
    pool/directory/directory_versions.cpp
    pool/directory/etcd.cpp
    pool/directory/etcd_address.cpp
    pool/directory/etcd_cluster.cpp
    pool/directory/etcd_member.cpp
    pool/directory/etcd_reply.cpp
    pool/directory/http.cpp
    pool/directory/key_database.cpp
    pool/directory/key_table.cpp
    pool/directory/keys.cpp
    pool/directory/lease_keeper.cpp
    pool/directory/listings.cpp
    pool/directory/pool_address.cpp
    pool/directory/remote_table.cpp
    pool/directory/tls.cpp
    pool/node/data_folder.cpp
    pool/node/drainer.cpp
    pool/node/evictor.cpp
    pool/node/metrics.cpp
    pool/node/monitor.cpp
    pool/node/node.cpp
    pool/node/node_bounce_buffer.cpp
    pool/node/node_context.cpp
    pool/node/node_server.cpp
    pool/node/repairer.cpp
    pool/node/served_checkpoint.cpp
    pool/node/share_copy.cpp
    pool/node/share_file.cpp
    pool/node/share_maintainer.cpp
    pool/node/share_reconciler.cpp
    pool/node/share_table.cpp
    pool/protocol/coverage.cpp
    pool/protocol/extent_map.cpp
    pool/protocol/node_calls.cpp
    pool/protocol/placement.cpp
    pool/protocol/record.cpp
    pool/protocol/version_layout.cpp
    source.cpp
    store/slab_allocator.cpp
    store/store.cpp
    store/store_server.cpp
  HEADERS
    file_source.hpp
    pool/monitor.hpp
    pool/node.hpp
    pool/options.hpp
    pool/pool.hpp
    pool/version_info.hpp
    pool/weights.hpp
    source.hpp
  PUBLIC towline::transport
  PRIVATE OpenSSL::Crypto OpenSSL::SSL SQLite::SQLite3
  BUILD_ONLY nlohmann_json::nlohmann_json)

towline_library(kv
  SOURCES
    kv/cache.cpp
    kv/geometry.cpp
    kv/offer_table.cpp
    kv/pull_job.cpp
    kv/ticket.cpp
  HEADERS
    kv/cache.hpp
  PUBLIC towline::transport
  PRIVATE towline::pool)

towline_library(guard
  SOURCES
    model/ledger.cpp
    model/model_guard.cpp
  HEADERS
    model/ledger.hpp
    model/model_guard.hpp
  PUBLIC towline::transport)

towline_library(offload
  SOURCES
    model/block_index.cpp
    offload/placement/block_store.cpp
    offload/placement/budget.cpp
    offload/placement/find_blocks.cpp
    offload/placement/sharded_store.cpp
    offload/schedule/block_predictor.cpp
    offload/schedule/graph_schedule.cpp
    offload/schedule/slot_ring.cpp
    offload/stats/block_timer.cpp
    offload/stats/timeline.cpp
    offload/training/work_queue.cpp
  HEADERS
    offload/block_stats.hpp
    offload/blocks.hpp
    offload/work_queue.hpp
  PUBLIC towline::transport
  BUILD_ONLY nlohmann_json::nlohmann_json)

towline_library(vae
  SOURCES
    vae/exchange.cpp
    vae/plan.cpp
  HEADERS
    vae/plan.hpp
  PUBLIC towline::transport)

if(TOWLINE_TORCH)
  towline_library(engine TORCH
    SOURCES
      launch.cpp
      model/formula.cpp
      model/guard_of.cpp
      model/recorded_source.cpp
      model/source_checks.cpp
      model_state.cpp
      offload/placement/initial_values.cpp
      offload/placement/initializer.cpp
      offload/placement/partition.cpp
      offload/placement/placed_weights.cpp
      offload/schedule/host_edit_tracker.cpp
      offload/streamer/block_runs.cpp
      offload/streamer/streamer.cpp
      offload/streamer/updates.cpp
      offload/training/backward.cpp
      offload/training/deferred_linear.cpp
      offload/training/host_copies.cpp
      reload/layer_loader.cpp
      reload/layers.cpp
      reload/load_into.cpp
      reload/reloader.cpp
      vae/band.cpp
      vae/decode.cpp
      vae/fingerprint.cpp
      vae/pixels.cpp
    HEADERS
      launch.hpp
      model/formula.hpp
      model/recorded_source.hpp
      model_state.hpp
      module.hpp
      offload/deferred_linear.hpp
      offload/initializer.hpp
      offload/options.hpp
      offload/streamer.hpp
      reload/load_into.hpp
      reload/options.hpp
      reload/reloader.hpp
      vae/band.hpp
      vae/decode.hpp
      vae/fingerprint.hpp
    PUBLIC towline::guard towline::kv towline::offload towline::pool towline::tensor towline::vae)
  target_precompile_headers(towline_engine REUSE_FROM towline_tensor)
endif()
