#include <iomanip>

#include <towline/common/file.hpp>
#include <towline/common/parse.hpp>
#include <towline/common/random.hpp>
#include <towline/common/system.hpp>
#include <towline/transport/control/token.hpp>

namespace towline {
namespace {

namespace fs = std::filesystem;

void prepare_per_user_file(const fs::path& path) {
  std::error_code error;
  if (!fs::exists(path, error)) {
    make_folder(path.parent_path());
    // If several processes start together, one creates the file and all read its token.
    OutputFile file(path, 0600);
    for (const uint64_t word : random_value<std::array<uint64_t, 4>>()) {
      file.write(text(std::hex, std::setfill('0'), std::setw(16), word));
    }
    file.write("\n");
    file.commit_if_absent();
  }
  const auto others = fs::perms::group_all | fs::perms::others_all;
  if ((fs::status(path).permissions() & others) != fs::perms::none) {
    throw AccessError("other users can reach ", quote(path.native()), " (run `chmod 600` on it)");
  }
}

std::string read_token_file(const AgentOptions& options) {
  const fs::path path = token_path(options);
  // The permissions of a file that the user named are not checked, since mounted secrets are often
  // 0644.
  if (options.token_file.empty()) prepare_per_user_file(path);
  const InputFile file(path);
  const std::string contents = file.read(0, file.size());
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  const std::string_view token = trim(std::string_view(contents).substr(
      contents.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0));
  if (token.empty()) {
    throw FormatError(quote(path.native()), " is empty",
                      options.token_file.empty() ? " (delete it)" : "");
  }
  if (token.find('\0') != std::string_view::npos) {
    throw FormatError(quote(path.native()), " is not text (save it as UTF-8)");
  }
  return std::string(token);
}

}  // namespace

fs::path token_path(const AgentOptions& options) {
  if (!options.token_file.empty()) return options.token_file;
  fs::path base = environment("XDG_CONFIG_HOME");
  if (base.empty()) {
    base = environment("HOME");
    if (base.empty()) throw NotFoundError("HOME is not set");
    base /= ".config";
  }
  return base / "towline" / "token";
}

std::string resolve_token(const AgentOptions& options) {
  std::string token(trim(options.token));
  if (!options.token.empty() && token.empty()) {
    throw InvalidArgumentError("the token is only white space");
  }
  if (token.empty()) {
    attempt([&] { token = read_token_file(options); })
        .within("TOWLINE_TOKEN is not set, and the token file is of no use")
        .check();
  }
  return token;
}

}  // namespace towline
