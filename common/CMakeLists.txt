towline_library(common
  SOURCES background.cpp error.cpp file.cpp log.cpp recycler.cpp text.cpp units.cpp wait.cpp
  PUBLIC Threads::Threads)
if(TOWLINE_SANITIZE)
  target_compile_definitions(towline_common PUBLIC TOWLINE_SANITIZED=1)
else()
  target_compile_definitions(towline_common PUBLIC TOWLINE_SANITIZED=0)
endif()
