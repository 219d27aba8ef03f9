# Settings and helpers that every target shares.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 12 CACHE STRING "How many sources a unity file includes")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_compile_options(-Wall -Wextra)
if(CMAKE_UNITY_BUILD)
  # GCC takes the sources that a unity file includes for headers.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endif()
if(TOWLINE_SANITIZE)
  add_compile_options(-fsanitize=${TOWLINE_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${TOWLINE_SANITIZE})
  # GCC warns at each of Asio's fences, which ThreadSanitizer does not model.
  if(TOWLINE_SANITIZE MATCHES thread)
    add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  endif()
endif()

# Headers sit beside their sources, and are included as <towline/layer/...> through these links.
set(TOWLINE_INCLUDE_DIR ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${TOWLINE_INCLUDE_DIR}/towline)
foreach(layer common storage transport engine)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${layer} ${TOWLINE_INCLUDE_DIR}/towline/${layer} SYMBOLIC)
endforeach()

# towline_library(NAME [TORCH] SOURCES ... HEADERS ... [PUBLIC ...] [PRIVATE ...] [BUILD_ONLY ...])
# makes towline::NAME. HEADERS are its public ones, and no other is installed. Users do not need
# what is BUILD_ONLY, nor LibTorch unless they link a library that says TORCH.
function(towline_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg TORCH "" "SOURCES;HEADERS;PUBLIC;PRIVATE;BUILD_ONLY")
  add_library(towline_${name} STATIC ${arg_SOURCES})
  add_library(towline::${name} ALIAS towline_${name})
  target_compile_features(towline_${name} PUBLIC cxx_std_20)
  target_include_directories(towline_${name} PUBLIC $<BUILD_INTERFACE:${TOWLINE_INCLUDE_DIR}>)
  list(TRANSFORM arg_BUILD_ONLY REPLACE ".+" "$<BUILD_INTERFACE:\\0>")
  target_link_libraries(towline_${name}
    PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE} ${arg_BUILD_ONLY})
  if(TOWLINE_INSTALL)
    towline_install_library(${name} ${arg_TORCH} ${arg_HEADERS})
  endif()
endfunction()
