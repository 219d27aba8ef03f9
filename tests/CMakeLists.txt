include(GoogleTest)

add_subdirectory(simulated)

add_library(test_support STATIC
  support/child.cpp support/data_hold.cpp support/devices.cpp support/etcd.cpp
  support/machine.cpp support/paged.cpp support/patterns.cpp support/relay.cpp)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC towline::transport host_device ${CMAKE_DL_LIBS})
add_dependencies(test_support stand_ins)
add_library(asan_support OBJECT support/asan.cpp)
add_library(tsan_support OBJECT support/tsan.cpp)
if(TOWLINE_SANITIZE MATCHES address)
  target_link_libraries(test_support INTERFACE $<TARGET_OBJECTS:asan_support>)
elseif(TOWLINE_SANITIZE MATCHES thread)
  target_link_libraries(test_support
    INTERFACE $<TARGET_OBJECTS:tsan_support> -Wl,--wrap=sendmsg,--wrap=recvmsg,--wrap=send,--wrap=recv)
endif()

foreach(program no_ptrace remote_agent)
  add_executable(${program} support/${program}.cpp)
  target_link_libraries(${program} PRIVATE test_support)
endforeach()

function(towline_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINK")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE test_support GTest::gmock_main ${arg_LINK})
  # The code under test is optimised. Optimising the tests too would double the build.
  target_compile_options(${name} PRIVATE -O0)
  target_precompile_headers(${name} PRIVATE <gmock/gmock.h>)
  add_dependencies(${name} no_ptrace remote_agent)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES TIMEOUT 120)
endfunction()

function(towline_guest_test name)
  add_test(NAME softroce.${name} COMMAND ${PROJECT_SOURCE_DIR}/tests/in-guest ${ARGN})
  set_tests_properties(softroce.${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 1500 COST 300
                       RESOURCE_LOCK guest)
endfunction()

add_subdirectory(fuzz)
add_subdirectory(soak)

# The kernels must run on each of these compute capabilities.
list(JOIN TOWLINE_CUDA_ARCHITECTURES " " gpu_codes)
if(TOWLINE_HAS_CUDA AND NOT gpu_codes)
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE gpu_codes)
  string(REGEX REPLACE "[^0-9]+" " " gpu_codes "${gpu_codes}")
endif()

towline_test(core_test
  SOURCES
    common/codec_test.cpp
    common/descriptor_offer_test.cpp
    common/log_test.cpp
    common/units_test.cpp
    common/wait_test.cpp
    engine/kv/kv_bytes_test.cpp
    engine/kv/kv_test.cpp
    engine/model/model_guard_test.cpp
    engine/offload/blocks_test.cpp
    engine/offload/budget_test.cpp
    engine/offload/device_slots_test.cpp
    engine/offload/graph_schedule_test.cpp
    engine/offload/sharded_store_test.cpp
    engine/offload/slot_ring_test.cpp
    engine/offload/work_queue_test.cpp
    engine/pool/change_requests_test.cpp
    engine/pool/checkpoint_test.cpp
    engine/pool/device_pool_test.cpp
    engine/pool/directory_bytes_test.cpp
    engine/pool/directory_test.cpp
    engine/pool/node_bytes_test.cpp
    engine/pool/node_service_test.cpp
    engine/pool/nodes_test.cpp
    engine/pool/page_recycler_test.cpp
    engine/pool/placement_test.cpp
    engine/pool/pool_test.cpp
    engine/pool/restart_test.cpp
    engine/store/store_bytes_test.cpp
    engine/store/store_test.cpp
    engine/vae/plan_test.cpp
    storage/cuda/cuda_test.cpp
    storage/layout/changes_test.cpp
    storage/layout/checkpoint_test.cpp
    storage/layout/device_copy_test.cpp
    storage/layout/layout_bytes_test.cpp
    storage/layout/layout_test.cpp
    storage/layout/plan_cache_test.cpp
    storage/layout/planner_test.cpp
    storage/layout/properties_test.cpp
    storage/layout/recipe_test.cpp
    storage/layout/ring_pipeline_test.cpp
    storage/memory/bulk_copier_test.cpp
    storage/memory/registration_cache_test.cpp
    support/heap_calls.cpp
    transport/api/debug_log_test.cpp
    transport/api/endurance_test.cpp
    transport/api/features_test.cpp
    transport/api/promises_test.cpp
    transport/api/transfers_test.cpp
    transport/backend/backlog_test.cpp
    transport/backend/topology_test.cpp
    transport/backends/backend_bytes_test.cpp
    transport/backends/libfabric_test.cpp
    transport/backends/pairing_test.cpp
    transport/backends/rails_test.cpp
    transport/backends/shm_test.cpp
    transport/backends/tcp_test.cpp
    transport/backends/ucx_test.cpp
    transport/backends/verbs_test.cpp
    transport/control/control_test.cpp
    transport/control/limits_test.cpp
    transport/control/requests_bytes_test.cpp
    transport/group/group_bytes_test.cpp
    transport/group/group_test.cpp
    transport/group/nccl_test.cpp
    transport/initiator/mapped_test.cpp
    transport/initiator/ordering_test.cpp
    transport/initiator/staging_test.cpp
    transport/io/loop_test.cpp
    transport/rpc/typed_call_test.cpp
    transport/target/gaps_test.cpp
  LINK towline::guard towline::kv towline::offload towline::pool towline::vae)
target_compile_definitions(core_test
  PRIVATE TOWLINE_TOPOLOGIES="${CMAKE_CURRENT_SOURCE_DIR}/transport/backend/topologies"
          TOWLINE_GPU_CODES="${gpu_codes}"
          TOWLINE_CUDA_STUB="$<$<BOOL:${TOWLINE_HAS_CUDA}>:${CUDAToolkit_LIBRARY_DIR}/stubs/libcuda.so>")

# This is a separate program, since it replaces libfabric.
towline_test(efa_test SOURCES transport/backends/efa_test.cpp LINK stand_in_efa)

# This is a separate program, since it replaces `new` and the recycler.
if(NOT TOWLINE_SANITIZE MATCHES "thread|fuzzer")
  towline_test(allocation_test
    SOURCES
      engine/kv/kv_allocation_test.cpp
      support/failing_heap.cpp
      transport/api/allocation_test.cpp
    LINK towline::kv towline::pool -Wl,--wrap=_ZN7towline8recyclerEv)
endif()

# This is a separate program, since it has the modelled fabric in place of libibverbs.
towline_test(fabric_test
  SOURCES
    simulated/fabric/model_test.cpp
    transport/backends/fabric/faults_test.cpp
    transport/backends/fabric/pairing_test.cpp
    transport/backends/fabric/resources_test.cpp
    transport/backends/fabric/settings_test.cpp
  LINK modelled_verbs)

add_test(NAME no_ptrace.suite COMMAND no_ptrace $<TARGET_FILE:core_test> --gtest_filter=*/shm)
set_tests_properties(no_ptrace.suite PROPERTIES TIMEOUT 600 LABELS slow-when-sanitized)

# The guest is emulated, so its longer tests wait for `--full`.
set(on_verbs */verbs:VerbsOnly.*:RailsOnly.*:GpuDirect.*:*Transfers.Between*/verbs_*)
if(NOT TOWLINE_SANITIZE)
  set(longest Endurance.ManyCycles*/verbs:Scale.*/verbs)
  towline_guest_test(verbs $<TARGET_FILE:core_test> --gtest_filter=${on_verbs}-${longest})
  # Only UCX's own code differs from that on the host, and it is not built with a sanitizer.
  set(on_ucx Transfers.*/ucx:Promises.After*/ucx:UcxAnywhere.*)
  towline_guest_test(ucx $<TARGET_FILE:core_test> --gtest_filter=${on_ucx})
  towline_guest_test(rest $<TARGET_FILE:core_test>
    --gtest_filter=*/ucx:*/verbs_*:${longest}-${on_ucx})
  towline_guest_test(allocations $<TARGET_FILE:allocation_test> --gtest_filter=*/verbs)
  set_tests_properties(softroce.allocations PROPERTIES LABELS full)
  set_tests_properties(softroce.rest PROPERTIES
    LABELS full TIMEOUT 3100 ENVIRONMENT SOFTROCE_TIMEOUT=3000)
else()
  # No UCX here: its thread calls the NIC's driver under locks that a sanitizer cannot see.
  towline_guest_test(verbs $<TARGET_FILE:core_test> --gtest_filter=${on_verbs}-GpuDirect.Ucx*)
  set_tests_properties(softroce.verbs PROPERTIES
    LABELS slow-when-sanitized TIMEOUT 3100 ENVIRONMENT SOFTROCE_TIMEOUT=3000)
  towline_guest_test(brief $<TARGET_FILE:core_test>
    --gtest_filter=Transfers.Between*/verbs:Transfers.Thousands*/verbs:Promises.AfterACancel*/verbs:Promises.AfterRevoke*/verbs:Promises.AKilled*/verbs:Promises.Closing*/verbs:RailsOnly.WithNoneLeftAuto*:GpuDirect.Each*)
  if(TOWLINE_SANITIZE MATCHES thread)
    set_tests_properties(softroce.brief PROPERTIES LABELS slow-when-sanitized)
  endif()
endif()

if(TOWLINE_TORCH)
  towline_test(tensor_test
    SOURCES
      engine/model/recorded_source_test.cpp
      engine/offload/device_streamer_test.cpp
      engine/reload/device_reload_test.cpp
      storage/tensor/device_tensors_test.cpp
      storage/tensor/residency_test.cpp
      storage/tensor/slicing_test.cpp
      storage/tensor/torch_internals_test.cpp
    LINK towline::engine)
  add_dependencies(tensor_test torch_streams)
  add_test(NAME example.stream_module COMMAND stream_module tcp)
  set_tests_properties(example.stream_module PROPERTIES ENVIRONMENT TOWLINE_TOKEN=test TIMEOUT 120)
  towline_guest_test(stream_module $<TARGET_FILE:stream_module> verbs)
  set_tests_properties(softroce.stream_module PROPERTIES
    PASS_REGULAR_EXPRESSION "pass 3: output equal, 6 registrations" FAIL_REGULAR_EXPRESSION DIFFERENT)
  add_test(NAME example.decode_vae COMMAND decode_vae tcp 3)
  set_tests_properties(example.decode_vae PROPERTIES ENVIRONMENT TOWLINE_TOKEN=test TIMEOUT 120)
  towline_guest_test(decode_vae $<TARGET_FILE:decode_vae> verbs)
  set_tests_properties(softroce.decode_vae PROPERTIES
    PASS_REGULAR_EXPRESSION "over verbs.*all as expected")
endif()
