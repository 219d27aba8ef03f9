add_executable(limits limits.cpp)
target_link_libraries(limits PRIVATE Threads::Threads)

foreach(program fabric_counts fabric_rates work_requests)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE towline::transport host_device modelled_verbs)
endforeach()

add_executable(planning planning.cpp)
target_link_libraries(planning PRIVATE towline::pool)

add_executable(staging staging.cpp)
target_link_libraries(staging PRIVATE towline::transport)

add_executable(comparing comparing.cpp)
target_link_libraries(comparing PRIVATE towline::storage)
