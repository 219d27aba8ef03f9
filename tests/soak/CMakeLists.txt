foreach(program soak soak_node)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE test_support)
endforeach()
add_dependencies(soak soak_node)

# `./dev soak` runs the long ones.
foreach(backend shm tcp ucx)
  add_test(NAME soak.${backend} COMMAND soak ${backend} 60 1)
  set_tests_properties(soak.${backend} PROPERTIES TIMEOUT 900 LABELS slow-when-sanitized)
endforeach()
