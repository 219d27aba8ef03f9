# What `cmake --install` gives a C++ project: the libraries, their public headers and a package.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

function(towline_install_library name needs_torch)
  set(export core)
  if(needs_torch)
    set(export torch)
  endif()
  set_target_properties(towline_${name} PROPERTIES EXPORT_NAME ${name})
  install(TARGETS towline_${name} EXPORT towline-${export} COMPONENT cpp
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  file(RELATIVE_PATH layer ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  foreach(header ${ARGN})
    cmake_path(GET header PARENT_PATH folder)
    install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/towline/${layer}/${folder}
            COMPONENT cpp)
  endforeach()
endfunction()

function(towline_install_package)
  set(folder ${CMAKE_INSTALL_LIBDIR}/cmake/towline)
  install(EXPORT towline-core NAMESPACE towline:: DESTINATION ${folder} COMPONENT cpp)
  if(TOWLINE_TORCH)
    install(EXPORT towline-torch NAMESPACE towline:: DESTINATION ${folder} COMPONENT cpp)
    set(torch_release ${LibTorch_RELEASE})
  endif()
  configure_file(cmake/towline-config.cmake.in package/towline-config.cmake @ONLY)
  write_basic_package_version_file(package/towline-config-version.cmake
                                   COMPATIBILITY AnyNewerVersion)
  install(FILES cmake/FindLibTorch.cmake ${PROJECT_BINARY_DIR}/package/towline-config.cmake
                ${PROJECT_BINARY_DIR}/package/towline-config-version.cmake
          DESTINATION ${folder} COMPONENT cpp)
endfunction()
