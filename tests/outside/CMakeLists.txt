# This stands for a user's project, which knows Towline only as it is installed.
cmake_minimum_required(VERSION 3.25)
project(outside CXX)

set(LAYER transport CACHE STRING "transport or engine")
find_package(towline 0.1 REQUIRED COMPONENTS ${LAYER})
add_executable(outside ${LAYER}.cpp)
target_link_libraries(outside PRIVATE towline::${LAYER})
