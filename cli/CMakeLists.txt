add_executable(towline
  bench.cpp bench_memory.cpp bench_report.cpp child_process.cpp doctor.cpp hub.cpp list.cpp main.cpp pool_commands.cpp
  progress_bar.cpp serve.cpp stop_signals.cpp)
target_link_libraries(towline PRIVATE towline::pool CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(towline PRIVATE TOWLINE_VERSION="${PROJECT_VERSION}")

if(SKBUILD)
  install(TARGETS towline DESTINATION ${SKBUILD_SCRIPTS_DIR})
elseif(TOWLINE_INSTALL)
  install(TARGETS towline COMPONENT cpp)
endif()
