#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <ranges>

#include <towline/common/error.hpp>
#include <towline/common/file.hpp>
#include <towline/common/parse.hpp>
#include <towline/storage/layout/files/carried_files.hpp>
#include <towline/storage/layout/files/checkpoint_names.hpp>

namespace towline {
namespace {

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

/// Cuts "-00001-of-00002" out of `name`, and returns the second number.
std::optional<uint64_t> cut_shard_numbers(std::string& name) {
  constexpr std::string_view kDigits = "0123456789";
  constexpr std::string_view kOf = "-of-";
  const size_t of = name.rfind(kOf);
  if (of == std::string::npos || of == 0) return std::nullopt;
  const size_t start = name.find_last_not_of(kDigits, of - 1);
  const size_t second = of + kOf.size();
  const size_t end = name.find_first_not_of(kDigits, second);
  if (start == std::string::npos || start + 1 == of || !is_one_of({&name[start], 1}, {"-", "_"}) ||
      end == std::string::npos || name[end] != '.') {
    return std::nullopt;
  }
  const auto count = to_number<uint64_t>(std::string_view(name).substr(second, end - second));
  if (count) name.erase(start, end - start);
  return count;
}

template <class Test>
std::vector<WeightsName> filtered(std::vector<WeightsName> weights, Test test) {
  std::erase_if(weights, [&](const WeightsName& each) { return !test(each); });
  return weights;
}

/// Returns the file that `from_pretrained` would open. Given both, transformers takes the single
/// file and diffusers the index.
std::optional<WeightsName> find_standard(const std::vector<WeightsName>& weights,
                                         std::string_view variant, bool diffusers) {
  std::array order{std::pair(kModelStem, WeightsFileKind::kSingle),
                   std::pair(kModelStem, WeightsFileKind::kIndex),
                   std::pair(kDiffusersStem, WeightsFileKind::kIndex),
                   std::pair(kDiffusersStem, WeightsFileKind::kSingle)};
  if (diffusers) std::ranges::rotate(order, order.begin() + 2);
  for (const auto& [stem, kind] : order) {
    for (const WeightsName& each : weights) {
      if (each.stem == stem && each.kind == kind && each.variant == variant) return each;
    }
  }
  return std::nullopt;
}

}  // namespace

bool is_known_stem(std::string_view stem) {
  return is_one_of(stem, {kModelStem, kDiffusersStem, kAdapterStem, kDiffusersLoraStem});
}

std::optional<WeightsName> WeightsName::parse(std::string_view name) {
  // Hidden files, such as the "._" files that macOS leaves, are not weights.
  if (name.empty() || name.starts_with('.')) return std::nullopt;
  WeightsName parsed;
  std::string rest = parsed.name = name;
  if (const auto shards = cut_shard_numbers(rest)) {
    parsed.kind = WeightsFileKind::kShard;
    parsed.shards = *shards;
  }
  std::vector<std::string> words;
  for (const auto word : std::views::split(rest, '.')) words.emplace_back(word.begin(), word.end());
  parsed.stem = words.front();
  words.erase(words.begin());
  if (!words.empty() && words.back() == "json" && std::erase(words, "index") != 0) {
    parsed.kind = WeightsFileKind::kIndex;
    words.pop_back();
  }
  const auto is_format = [](std::string_view word) {
    return is_one_of(word, {"safetensors", "bin", "pt", "pth", "ckpt", "h5", "msgpack"});
  };
  // An index has its variant on either side of its format.
  const auto format = std::find_if(words.rbegin(), words.rend(), is_format);
  if (format == words.rend() ||
      (parsed.kind != WeightsFileKind::kIndex && format != words.rbegin())) {
    return std::nullopt;
  }
  parsed.safetensors = *format == "safetensors";
  for (const std::string& word : words) {
    if (word != *format) parsed.variant += parsed.variant.empty() ? word : '.' + word;
  }
  return parsed;
}

bool WeightsName::is_model() const {
  return is_one_of(stem, {kModelStem, kDiffusersStem, "pytorch_model", "tf_model", "flax_model",
                          "consolidated"});
}

void WeightsName::refuse_shard(std::string_view path) const {
  if (shards <= 1) return;
  throw InvalidArgumentError(quote(path), " is one shard of ", shards,
                             " (name the folder that holds them all and their index)");
}

std::vector<WeightsName> weights_among(const std::vector<std::string>& names) {
  std::vector<WeightsName> weights;
  for (const std::string& name : names) {
    if (auto parsed = WeightsName::parse(name)) weights.push_back(std::move(*parsed));
  }
  return weights;
}

bool is_diffusers_config(std::string_view config) {
  return nlohmann::json::parse(config, nullptr, false).contains("_diffusers_version");
}

bool has_diffusers_config(const std::filesystem::path& folder) {
  // A config.json that cannot be read says nothing, and tensors can be used without it.
  std::string config;
  static_cast<void>(attempt([&] {
    const InputFile file(folder / "config.json");
    if (file.size() <= kMaxCarriedBytes) config = file.read(0, file.size());
  }));
  return is_diffusers_config(config);
}

FolderListing FolderListing::of(const std::filesystem::path& folder) {
  return {folder, list_folder(folder), has_diffusers_config(folder)};
}

bool FolderListing::holds_model() const {
  return std::ranges::any_of(weights_among(names), &WeightsName::is_model);
}

void FolderListing::refuse_adapter_beside_model() const {
  const std::vector<WeightsName> weights = weights_among(names);
  const auto adapter = std::ranges::find(weights, kAdapterStem, &WeightsName::stem);
  auto model = std::ranges::find_if(weights, [](const WeightsName& each) {
    return each.is_model() && each.kind != WeightsFileKind::kShard;
  });
  if (model == weights.end()) model = std::ranges::find_if(weights, &WeightsName::is_model);
  if (adapter == weights.end() || model == weights.end()) return;
  throw InvalidArgumentError(quote(place), " holds both the adapter ", quote(adapter->name),
                             " and the model ", quote(model->name),
                             " (name the safetensors file that you mean)");
}

void FolderListing::refuse_pipeline() const {
  if (std::ranges::count(names, "model_index.json") == 0) return;
  const char* example = std::ranges::count(names, "unet") != 0 ? "unet" : "transformer";
  throw InvalidArgumentError(quote(place), " is a pipeline of several models (name one component, ",
                             "such as ", quote((std::filesystem::path(place) / example).native()),
                             ")");
}

WeightsName FolderListing::choose(std::string_view variant) const {
  const std::vector<WeightsName> all = weights_among(names);
  const auto readable = filtered(all, [&](const WeightsName& each) {
    return each.safetensors && (variant.empty() || each.variant == variant);
  });
  if (auto standard = find_standard(readable, variant, diffusers)) return std::move(*standard);
  refuse_pipeline();
  refuse_adapter_beside_model();

  const auto others =
      filtered(all, [](const WeightsName& each) { return each.is_model() && !each.safetensors; });
  if (readable.empty() && !variant.empty()) {
    throw NotFoundError(quote(place), " holds no safetensors file of the variant ", quote(variant));
  }
  if (readable.empty()) {
    throw NotFoundError(
        quote(place), " holds no safetensors file",
        others.empty() ? "" : text(" (convert ", quote(others[0].name), " to safetensors)"));
  }
  const auto of_kind = [&](WeightsFileKind kind) {
    return filtered(readable, [&](const WeightsName& each) { return each.kind == kind; });
  };
  const std::vector<WeightsName> indexes = of_kind(WeightsFileKind::kIndex);
  if (const auto shards = of_kind(WeightsFileKind::kShard); indexes.empty() && !shards.empty()) {
    throw NotFoundError(quote(place), " holds the shard ", quote(shards[0].name),
                        " but no .safetensors.index.json");
  }
  std::vector<WeightsName> found = filtered(readable, [](const WeightsName& each) {
    return each.kind != WeightsFileKind::kShard &&
           (each.stem == kModelStem || each.stem == kDiffusersStem);
  });
  if (found.empty()) found = indexes.empty() ? of_kind(WeightsFileKind::kSingle) : indexes;
  if (found.size() > 1) {
    throw InvalidArgumentError(quote(place), " holds several checkpoints, such as ",
                               quote(found[0].name), " and ", quote(found[1].name),
                               " (name one of them)");
  }
  if (!found[0].is_model() && !others.empty()) {
    throw InvalidArgumentError("the model in ", quote(place), " is ", quote(others[0].name),
                               ", which is not safetensors (convert it, or name ",
                               quote(found[0].name), " if you mean that file)");
  }
  return found[0];
}

}  // namespace towline
