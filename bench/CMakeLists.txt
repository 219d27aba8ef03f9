add_executable(limits limits.cpp)
target_link_libraries(limits PRIVATE Threads::Threads)
