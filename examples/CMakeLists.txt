if(TOWLINE_TORCH)
  add_executable(stream_module stream_module.cpp)
  target_link_libraries(stream_module PRIVATE towline::engine)
endif()
