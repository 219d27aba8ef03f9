towline_library(common
  SOURCES background.cpp descriptor_offer.cpp error.cpp file.cpp local_socket.cpp log.cpp parallel.cpp
          parse.cpp recycler.cpp system.cpp text.cpp units.cpp wait.cpp
  HEADERS descriptor.hpp error.hpp log.hpp progress.hpp text.hpp units.hpp wait.hpp
  PUBLIC Threads::Threads)
# codec.hpp, which every layer includes, reflects with Boost.PFR.
target_link_libraries(towline_common PUBLIC $<BUILD_INTERFACE:Boost::headers>)
string(COMPARE NOTEQUAL "${TOWLINE_SANITIZE}" "" sanitized)
target_compile_definitions(towline_common PUBLIC $<BUILD_INTERFACE:TOWLINE_SANITIZED=${sanitized}>)
