# A program that links this library gets it in place of rdma-core's. It has a folder of its own, so
# that no other program finds it by chance.
add_library(modelled_verbs SHARED
  carrier.cpp data_path.cpp device_verbs.cpp host_files.cpp host_table.cpp idleness.cpp
  interfaces.cpp model.cpp paths.cpp queue_verbs.cpp)
target_include_directories(modelled_verbs PUBLIC ../.. ${TOWLINE_INCLUDE_DIR})
target_include_directories(modelled_verbs SYSTEM PUBLIC ${IBVERBS_INCLUDE_DIR})
target_link_libraries(modelled_verbs PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(modelled_verbs PROPERTIES
  OUTPUT_NAME ibverbs SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fabric)
