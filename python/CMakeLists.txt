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
file(CONFIGURE OUTPUT towline/_build.py CONTENT "VERSION = \"${PROJECT_VERSION}\"\n")
# The extension fits one release of PyTorch, and towline/_extension.py finds it by this folder's name.
set(folder towline/_for_torch_${LibTorch_RELEASE})
set_target_properties(_core PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder})

if(SKBUILD)
  install(TARGETS _core DESTINATION ${folder})
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/towline/_build.py DESTINATION towline)
endif()
