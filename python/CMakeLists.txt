# pybind11 is the copy among PyTorch's headers, so that the two cannot disagree.
Python_add_library(_core MODULE WITH_SOABI
  bindings/awaiting.cpp bindings/devices.cpp bindings/group.cpp bindings/guard.cpp bindings/kv.cpp
  bindings/log.cpp bindings/module.cpp
  bindings/offload.cpp bindings/pool.cpp bindings/record.cpp bindings/reload.cpp
  bindings/signals.cpp bindings/store.cpp bindings/tensors.cpp bindings/transport.cpp
  bindings/vae.cpp bindings/views.cpp)
target_link_libraries(_core PRIVATE towline::engine LibTorch::python)
# Asio's statics would otherwise be shared with any other library's Asio, such as Ray's.
target_link_options(_core PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
# The loader would refuse an extension built for another PyTorch with a mangled name and no advice.
file(CONFIGURE OUTPUT towline/_build.py CONTENT
     "VERSION = \"${PROJECT_VERSION}\"\nTORCH_VERSION = \"${LibTorch_VERSION}\"\n")
set_target_properties(_core PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/towline)

if(SKBUILD)
  install(TARGETS _core DESTINATION towline)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/towline/_build.py DESTINATION towline)
endif()
