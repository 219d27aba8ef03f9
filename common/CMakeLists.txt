towline_library(common
  SOURCES error.cpp file.cpp log.cpp recycler.cpp text.cpp units.cpp wait.cpp
  PUBLIC Threads::Threads)
target_compile_definitions(towline_common PUBLIC TOWLINE_SANITIZED=$<BOOL:${TOWLINE_SANITIZE}>)
