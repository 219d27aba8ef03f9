towline_library(common
  SOURCES error.cpp file.cpp log.cpp text.cpp units.cpp wait.cpp
  PUBLIC Threads::Threads)
