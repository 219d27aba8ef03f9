#include <iostream>

#include <towline/common/log.hpp>
#include <towline/common/text.hpp>

namespace towline {

void warn(std::string_view message) { std::cerr << text("towline: ", printable(message), '\n'); }

}  // namespace towline
