#include <fnmatch.h>

#include <algorithm>
#include <array>

#include <towline/common/error.hpp>
#include <towline/storage/layout/files/carried_files.hpp>
#include <towline/storage/layout/files/checkpoint_names.hpp>

namespace towline {
namespace {

/// These patterns do not match every JSON or text file, because a training run's folder also holds
/// logs, data and credentials.
constexpr std::array kCarriedPatterns{
    // Configuration.
    "config.json", "*_config.json", "config_sentence_transformers.json", "modules.json",
    "params.json", "[0-9]*_*/config.json",
    // Chat templates.
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
    // Tokenizers.
    "tokenizer.json", "tokenizer.[0-9]*.json", "special_tokens_map.json", "added_tokens.json",
    "*vocab*.json", "*vocab*.txt", "merges.txt", "bpe.codes", "dict.txt", "normalizer.json",
    "tekken.json", "emoji.json", "byte_maps.json", "word_shape.json", "word_pronunciation.json",
    "*.tiktoken", "tiktoken.model", "*.tokenizer",
    // SentencePiece models.
    "*tokenizer*.model", "tokenizer.model.v[0-9]", "spiece.model", "sentencepiece*.model",
    "spm*.model", "*bpe*.model", "*.spm"};

bool is_pickle(std::string_view contents) {
  const bool states_protocol =
      contents.size() > 1 && contents[0] == '\x80' && contents[1] >= 2 && contents[1] <= 5;
  return states_protocol || contents.starts_with("PK\x03\x04");
}

}  // namespace

bool is_carried_name(std::string_view name) {
  const std::string terminated(name);
  if (printable(name) != name || name.find('\\') != std::string_view::npos) return false;
  // With these flags no wildcard matches a slash, or a dot at the start of a name.
  return std::ranges::any_of(kCarriedPatterns, [&](const char* pattern) {
    return ::fnmatch(pattern, terminated.c_str(), FNM_PATHNAME | FNM_PERIOD) == 0;
  });
}

bool is_carried_folder(std::string_view name) {
  return is_carried_name(text(name, "/config.json")) || is_carried_name(text(name, "/a.jinja"));
}

bool goes_with(std::string_view name, std::string_view stem, bool folder_holds_model) {
  const bool adapter = stem == kAdapterStem || stem == kDiffusersLoraStem;
  if (name == "adapter_config.json") return adapter || !folder_holds_model;
  return !adapter || !folder_holds_model ||
         (name != "config.json" && name != "generation_config.json");
}

void check_carried(std::string_view name, std::string_view contents) {
  if (!is_carried_name(name)) {
    throw FormatError(quote(name), " is not the name of a configuration or tokenizer file");
  }
  if (is_pickle(contents)) {
    throw FormatError(quote(name), " is a pickle or a zip archive, and those are never carried");
  }
  if (contents.starts_with("version https://git-lfs")) {
    throw FormatError(quote(name), " is a Git LFS pointer, not the data (run `git lfs pull`)");
  }
}

}  // namespace towline
