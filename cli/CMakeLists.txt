add_executable(towline main.cpp bench.cpp commands.cpp)
target_link_libraries(towline PRIVATE towline::pool CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(towline PRIVATE TOWLINE_VERSION="${PROJECT_VERSION}")

if(SKBUILD)
  install(TARGETS towline DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  install(TARGETS towline)
endif()
