add_executable(limits limits.cpp)
target_link_libraries(limits PRIVATE Threads::Threads)

add_executable(work_requests work_requests.cpp)
target_link_libraries(work_requests PRIVATE towline::transport)

add_executable(planning planning.cpp)
target_link_libraries(planning PRIVATE towline::pool)

add_executable(staging staging.cpp)
target_link_libraries(staging PRIVATE towline::transport)

add_executable(comparing comparing.cpp)
target_link_libraries(comparing PRIVATE towline::storage)
