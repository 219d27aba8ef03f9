towline_library(transport
  SOURCES
    address.cpp
    agent.cpp
    backend.cpp
    backlog.cpp
    copier.cpp
    device_loop.cpp
    device_sample.cpp
    event.cpp
    grant.cpp
    group.cpp
    locked_memory.cpp
    loop.cpp
    options.cpp
    peer.cpp
    prepared.cpp
    remote_keys.cpp
    runtime.cpp
    topology.cpp
    control/audit.cpp
    control/channel.cpp
    control/connection.cpp
    control/dialer.cpp
    control/exposure.cpp
    control/handshake.cpp
    control/lease.cpp
    control/listener.cpp
    control/mailbox.cpp
    control/operation.cpp
    control/order.cpp
    control/route.cpp
    control/server.cpp
    control/session.cpp
    control/token.cpp
    group/all_reduce.cpp
    group/arithmetic.cpp
    group/inbox.cpp
    group/meeting.cpp
    group/mesh.cpp
    group/on_nccl.cpp
    group/step.cpp
    shm/backend.cpp
    shm/grant_view.cpp
    shm/local_socket.cpp
    shm/neighbour.cpp
    staging/passages.cpp
    staging/pipeline.cpp
    staging/shared_buffers.cpp
    staging/slots.cpp
    staging/stage_request.cpp
    staging/staging.cpp
    streams/conduit.cpp
    streams/ends.cpp
    streams/io_list.cpp
    streams/lanes.cpp
    streams/request.cpp
    streams/requester.cpp
    streams/responder.cpp
    tcp/backend.cpp
    ucx/backend.cpp
    ucx/context.cpp
    ucx/endpoint.cpp
    ucx/library.cpp
    ucx/link.cpp
    ucx/worker.cpp
    verbs/backend.cpp
    verbs/bounce_ring.cpp
    verbs/device.cpp
    verbs/fabric.cpp
    verbs/gid.cpp
    verbs/library.cpp
    verbs/ports.cpp
    verbs/queue_pair.cpp
    verbs/rail_end.cpp
    verbs/rail_link.cpp
    verbs/send_queue.cpp
  PUBLIC towline::storage
  PRIVATE Boost::headers OpenSSL::Crypto ${HWLOC_LIBRARY} ${CMAKE_DL_LIBS})
target_include_directories(towline_transport SYSTEM PRIVATE
  ${HWLOC_INCLUDE_DIR} ${IBVERBS_INCLUDE_DIR} ${UCX_INCLUDE_DIR})
if(TOWLINE_HAS_NCCL)
  target_sources(towline_transport PRIVATE nccl/communicator.cpp nccl/library.cpp)
  target_include_directories(towline_transport SYSTEM PRIVATE
    ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
else()
  target_sources(towline_transport PRIVATE nccl/absent.cpp)
endif()
