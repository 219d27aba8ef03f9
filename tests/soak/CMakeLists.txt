foreach(program soak soak_node kv_soak kv_soak_node)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE test_support)
endforeach()
target_link_libraries(kv_soak_node PRIVATE towline::kv)
add_dependencies(kv_soak kv_soak_node)
add_dependencies(soak soak_node kv_soak)

# `./dev soak` runs the long soaks.
foreach(backend shm tcp ucx libfabric)
  add_test(NAME soak.${backend} COMMAND soak ${backend} 60 1)
  add_test(NAME kv_soak.${backend} COMMAND kv_soak ${backend} 60 1)
  set_tests_properties(soak.${backend} kv_soak.${backend}
    PROPERTIES TIMEOUT 900 LABELS slow-when-sanitized)
endforeach()
set_tests_properties(soak.libfabric PROPERTIES LABELS "full;slow-when-sanitized")
