#include "hub.hpp"

#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <set>
#include <sstream>

#include <towline/common/error.hpp>
#include <towline/common/parse.hpp>
#include <towline/common/system.hpp>
#include <towline/storage/layout/files/carried_files.hpp>
#include <towline/storage/layout/files/checkpoint_names.hpp>
#include <towline/storage/layout/files/shard_file.hpp>

#include "child_process.hpp"

namespace towline::cli {
namespace {

namespace fs = std::filesystem;

/// Names a folder of a repository on the hub, and optionally one weights file in that folder.
struct HubPath {
  std::string repository;
  /// The folder is empty for the repository's top, and otherwise ends in a slash.
  std::string folder;
  std::optional<WeightsName> file;
};

bool is_hub_word(const std::string& word) {
  const auto is_plain = [](unsigned char character) {
    return std::isalnum(character) != 0 || character == '_' || character == '-' || character == '.';
  };
  return !word.empty() && word[0] != '.' && word[0] != '-' && std::ranges::all_of(word, is_plain);
}

bool exists_locally(const fs::path& path) {
  std::error_code ignored;
  return fs::symlink_status(path, ignored).type() != fs::file_type::not_found;
}

std::optional<HubPath> parse_hub_path(const fs::path& path) {
  std::vector<std::string> words(path.begin(), path.end());
  if (!words.empty() && words.back().empty()) words.pop_back();
  HubPath hub;
  if (!words.empty()) hub.file = WeightsName::parse(words.back());
  if (hub.file) words.pop_back();
  if (words.size() < 2 || !std::ranges::all_of(words, is_hub_word) || exists_locally(words[0])) {
    return std::nullopt;
  }
  hub.repository = text(words[0], '/', words[1]);
  for (const std::string& word : std::span(words).subspan(2)) hub.folder += word + '/';
  return hub;
}

std::vector<std::string> lines_of(const std::string& printed) {
  std::vector<std::string> lines;
  std::istringstream in(printed);
  for (std::string line; std::getline(in, line);) {
    if (!trim(line).empty()) lines.push_back(line);
  }
  return lines;
}

/// Returns the line of `errors` that states the cause, since `hf` may print a long traceback.
std::string cause_in(const std::string& errors) {
  const std::vector<std::string> lines = lines_of(errors);
  if (lines.empty()) return "it failed";
  const auto stated = std::find_if(lines.rbegin(), lines.rend(), [](const std::string& line) {
    return line.find("Error: ") != std::string::npos;
  });
  return printable(stated == lines.rend() ? lines.back() : *stated);
}

/// Returns a pattern for `hf download --include` that matches only `name`.
std::string literal_pattern(const std::string& name) {
  std::string pattern;
  for (const char character : name) {
    const bool special = character == '*' || character == '?' || character == '[';
    pattern += special ? std::string{'[', character, ']'} : std::string{character};
  }
  return pattern;
}

/// Lists and downloads one folder of a repository, by running `hf download`.
class HubFolder {
 public:
  HubFolder(HubPath path, const fs::path& program) : path_(std::move(path)) {
    // The command is often run from a virtual environment whose folder is not on PATH.
    const fs::path beside = program.parent_path() / "hf";
    hf_ = program.has_parent_path() && !fs::is_directory(beside) &&
                  ::access(beside.c_str(), X_OK) == 0
              ? beside
              : "hf";
  }

  /// Returns the files in the folder and its subfolders, as paths relative to the folder.
  std::vector<std::string> list() const {
    std::vector<std::string> names;
    for (const std::string& line :
         lines_of(run({"--quiet", "--dry-run", text("--include=", path_.folder, '*')}))) {
      if (line.starts_with(path_.folder)) names.push_back(line.substr(path_.folder.size()));
    }
    return names;
  }

  /// Downloads `names`, and returns the folder's path in the cache. It records the commit, so that
  /// later downloads come from the same one.
  fs::path download_first(const std::set<std::string>& names) {
    std::vector<std::string> options = including(names);
    options.emplace_back("--quiet");
    const std::vector<std::string> printed = lines_of(run(options));
    if (printed.empty()) throw FormatError("`hf download` did not say where it put the files");
    const fs::path snapshot = printed.back();
    commit_ = snapshot.filename();
    return snapshot / path_.folder;
  }

  /// Downloads more files of the recorded commit. On a terminal, `hf` shows its own progress.
  void download(const std::set<std::string>& names) const {
    std::vector<std::string> options = including(names);
    options.push_back("--revision=" + commit_);
    run(options, ::isatty(STDERR_FILENO) != 0);
  }

 private:
  std::vector<std::string> including(const std::set<std::string>& names) const {
    std::vector<std::string> options;
    options.reserve(names.size() + 1);
    for (const std::string& name : names) {
      options.push_back("--include=" + literal_pattern(path_.folder + name));
    }
    return options;
  }

  std::string run(std::vector<std::string> words, bool show_errors = false) const {
    words.insert(words.begin(), {hf_, "download", path_.repository});
    const std::string absent = text("there is no folder ", quote(path_.repository), " here, and ");
    ChildResult result;
    try {
      result = run_child(std::move(words), show_errors);
    } catch (const NotFoundError&) {
      throw NotFoundError(absent, "to download it from the hub needs the `hf` command ",
                          "beside this program or on PATH (run `pip install huggingface_hub`)");
    }
    if (result.succeeded) return std::move(result.output);
    throw NotFoundError(absent,
                        "`hf download` could not fetch it from the hub: ", cause_in(result.errors));
  }

  HubPath path_;
  std::string hf_;
  std::string commit_;
};

/// Lists the top level of a folder, given the `names` of its files at every depth.
FolderListing listing_of(const HubPath& path, const std::vector<std::string>& names) {
  std::set<std::string> top;
  for (const std::string& name : names) top.insert(name.substr(0, name.find('/')));
  std::string place = text(path.repository, '/', path.folder);
  place.pop_back();
  return {place, {top.begin(), top.end()}};
}

WeightsName choose_on_hub(const HubPath& path, const FolderListing& listing,
                          std::string_view variant) {
  if (listing.names.empty()) throw NotFoundError("the hub has no folder ", quote(listing.place));
  if (!path.file) {
    listing.refuse_adapter_beside_model();
    return listing.choose(variant);
  }
  const std::string whole = text(listing.place, '/', path.file->name);
  if (!path.file->safetensors || std::ranges::count(listing.names, path.file->name) == 0) {
    throw NotFoundError("the hub has no safetensors file ", quote(whole));
  }
  path.file->refuse_shard(whole);
  return *path.file;
}

/// Reads HF_HUB_OFFLINE by the same rules as huggingface_hub.
bool is_hub_offline() {
  const std::string value = environment("HF_HUB_OFFLINE");
  const auto is_value = [&](const char* word) { return ::strcasecmp(value.c_str(), word) == 0; };
  return std::ranges::any_of(std::array{"1", "on", "yes", "true"}, is_value);
}

Checkpoint open_on_hub(const HubPath& path, const Arguments& arguments) {
  HubFolder remote(path, arguments.program);
  if (is_hub_offline()) {
    // The hub cannot be asked what it has, so the checkpoint is whatever the cache holds.
    const fs::path folder = remote.download_first({"config.json"});
    return Checkpoint(path.file ? folder / path.file->name : folder, arguments.variant);
  }
  const std::vector<std::string> names = remote.list();
  FolderListing listing = listing_of(path, names);
  WeightsName weights = choose_on_hub(path, listing, arguments.variant);

  // The small files come first, since the configuration and the index say which weights are needed.
  std::set<std::string> small;
  for (const std::string& name : names) {
    if (is_carried_name(name) && goes_with(name, weights.stem, listing.holds_model())) {
      small.insert(name);
    }
  }
  for (const WeightsName& each : weights_among(listing.names)) {
    if (each.safetensors && each.kind == WeightsFileKind::kIndex) small.insert(each.name);
  }
  const fs::path folder = remote.download_first(small.empty() ? std::set{weights.name} : small);
  listing.diffusers = has_diffusers_config(folder);
  weights = choose_on_hub(path, listing, arguments.variant);

  std::set<std::string> large{weights.name};
  if (weights.kind == WeightsFileKind::kIndex) {
    for (const auto& [tensor, shard] : read_shard_index(folder / weights.name)) large.insert(shard);
  }
  remote.download(large);
  return Checkpoint(path.file ? folder / weights.name : folder, arguments.variant);
}

}  // namespace

Checkpoint open_checkpoint(const std::string& path, const Arguments& arguments) {
  if (const std::optional<HubPath> hub = parse_hub_path(path)) return open_on_hub(*hub, arguments);
  if (is_hub_word(path) && !exists_locally(path) && !WeightsName::parse(path)) {
    throw NotFoundError("there is no file or folder ", quote(path),
                        " (a hub id is written OWNER/NAME)");
  }
  return Checkpoint(path, arguments.variant);
}

}  // namespace towline::cli
