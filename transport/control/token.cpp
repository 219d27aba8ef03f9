#include <iomanip>

#include <towline/common/file.hpp>
#include <towline/common/random.hpp>
#include <towline/transport/control/token.hpp>

namespace towline {
namespace {

namespace fs = std::filesystem;

fs::path token_path() {
  fs::path base = environment("XDG_CONFIG_HOME");
  if (base.empty()) {
    base = environment("HOME");
    if (base.empty()) throw NotFoundError("HOME is not set");
    base /= ".config";
  }
  return base / "towline" / "token";
}

std::string read_token_file() {
  const fs::path path = token_path();
  if (std::error_code error; !fs::exists(path, error)) {
    make_folder(path.parent_path());
    // Of several processes that start together, one wins and all read its token.
    OutputFile file(path, 0600);
    for (const uint64_t word : random_value<std::array<uint64_t, 4>>()) {
      file.write(text(std::hex, std::setfill('0'), std::setw(16), word));
    }
    file.write("\n");
    file.commit_if_absent();
  }
  const InputFile file(path);
  const auto others = fs::perms::group_all | fs::perms::others_all;
  if ((fs::status(path).permissions() & others) != fs::perms::none) {
    throw AccessError("other users can reach ", quote(path.native()), " (run `chmod 600` on it)");
  }
  std::string token(trim(file.read(0, file.size())));
  if (token.empty()) throw FormatError(quote(path.native()), " is empty (delete it)");
  return token;
}

}  // namespace

std::string resolve_token(std::string_view given) {
  std::string token(trim(given));
  if (!given.empty() && token.empty()) throw InvalidArgumentError("the token is only white space");
  if (token.empty()) {
    attempt([&] { token = read_token_file(); })
        .within("TOWLINE_TOKEN is not set, and the token file is of no use")
        .check();
  }
  return token;
}

}  // namespace towline
