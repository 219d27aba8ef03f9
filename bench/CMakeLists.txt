add_executable(limits limits.cpp)
target_link_libraries(limits PRIVATE Threads::Threads)

add_library(null_device MODULE null_device.cpp)
target_include_directories(null_device SYSTEM PRIVATE ${IBVERBS_INCLUDE_DIR})
set_target_properties(null_device PROPERTIES
  OUTPUT_NAME ibverbs SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/null_device)

add_executable(work_requests work_requests.cpp)
target_link_libraries(work_requests PRIVATE towline::transport)

add_executable(planning planning.cpp)
target_link_libraries(planning PRIVATE towline::pool)

add_executable(staging staging.cpp)
target_link_libraries(staging PRIVATE towline::transport)

add_executable(comparing comparing.cpp)
target_link_libraries(comparing PRIVATE towline::storage)
