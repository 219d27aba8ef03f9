#include <algorithm>
#include <cctype>
#include <iomanip>

#include <towline/common/error.hpp>
#include <towline/common/log.hpp>
#include <towline/storage/layout/checkpoint.hpp>
#include <towline/storage/layout/files/target_folder.hpp>

namespace towline {
namespace {

/// Returns whether `layout` has most of the tensors in `file`, as a later version of that model
/// would. Returns nothing if the file cannot be read.
std::optional<bool> is_later_version(const Layout& layout, const std::filesystem::path& file) {
  std::optional<bool> alike;
  static_cast<void>(attempt([&] {
    const Checkpoint old = Checkpoint::tensors_only(file);
    const std::vector<Layout::Entry>& entries = old.layout().entries();
    const auto is_kept = [&](const Layout::Entry& entry) {
      return layout.find(entry.name) != nullptr;
    };
    alike = 2 * std::ranges::count_if(entries, is_kept) > std::ssize(entries);
  }));
  return alike;
}

void check_variant(const std::string& variant) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_';
  };
  if (std::ranges::all_of(variant, is_plain)) return;
  throw InvalidArgumentError("a variant has only letters, digits and underscores, unlike ",
                             quote(variant));
}

void remove_file(const std::filesystem::path& file) {
  std::error_code error;
  std::filesystem::remove(file, error);
  if (error) throw_errno(error.value(), text("cannot remove ", quote(file.native())));
}

}  // namespace

TargetFolder::TargetFolder(const CheckpointTarget& target, const Layout& layout,
                           const CheckpointExtras& extras)
    : path_(target.path), variant_(target.variant) {
  check_variant(variant_);
  if (std::error_code ignored; std::filesystem::is_directory(path_, ignored)) {
    listing_ = FolderListing::of(path_);
  }
  old_ = weights_among(listing_.names);
  stem_ = choose_stem(layout, extras);
  const bool is_model = stem_ == kModelStem || stem_ == kDiffusersStem;
  replaces_config_ = is_model && extras.files.contains("config.json");
  if (replaces_config_ || (is_model && !extras.stem.empty())) listing_.refuse_pipeline();
  // A folder has one config.json, and so one model: a new config.json replaces the weights of both
  // transformers and diffusers. Tensors without one replace the other library's file only if that
  // file is an earlier version of them.
  const WeightsName* other_library = stem_ == kDiffusersStem ? find(kModelStem) : nullptr;
  replaces_other_library_ =
      replaces_config_ ||
      (other_library != nullptr && is_later_version(layout, path_ / other_library->name) == true);
}

std::string_view TargetFolder::choose_stem(const Layout& layout,
                                           const CheckpointExtras& extras) const {
  for (const std::string_view stem : {kAdapterStem, kDiffusersLoraStem, kDiffusersStem}) {
    if (extras.stem == stem) return stem;
  }
  if (const auto config = extras.files.find("config.json"); config != extras.files.end()) {
    return is_diffusers_config(config->second) ? kDiffusersStem : kModelStem;
  }
  // Nothing says which library these tensors belong to, so they take the name of an earlier version
  // of them in the folder.
  for (const std::string_view stem : {kAdapterStem, kDiffusersLoraStem}) {
    const WeightsName* old = find(stem);
    if (old != nullptr && is_later_version(layout, path_ / old->name) == true) return stem;
  }
  const WeightsName* old = find(kDiffusersStem);
  const auto alike = old == nullptr ? std::nullopt : is_later_version(layout, path_ / old->name);
  if (!listing_.diffusers) {
    return alike == true && find(kModelStem) == nullptr ? kDiffusersStem : kModelStem;
  }
  if (alike != false) return kDiffusersStem;
  throw InvalidArgumentError(quote(path_.native()),
                             " holds another model: these tensors lack most of those in ",
                             quote(old->name), " (name another folder, or a .safetensors file)");
}

const WeightsName* TargetFolder::find(std::string_view stem) const {
  const auto found = std::ranges::find_if(old_, [&](const WeightsName& each) {
    return each.safetensors && each.stem == stem && each.variant == variant_ &&
           each.kind != WeightsFileKind::kShard;
  });
  return found == old_.end() ? nullptr : &*found;
}

bool TargetFolder::is_replaced(const WeightsName& weights) const {
  const bool other_library =
      replaces_other_library_ && (weights.stem == kModelStem || weights.stem == kDiffusersStem);
  return weights.safetensors && weights.variant == variant_ &&
         (weights.stem == stem_ || other_library);
}

std::vector<std::string> TargetFolder::weights_names(size_t count) const {
  const std::string base = text(stem_, variant_.empty() ? "" : ".", variant_);
  if (count == 1) return {base + ".safetensors"};
  if (stem_ == kAdapterStem || stem_ == kDiffusersLoraStem) {
    throw InvalidArgumentError("an adapter's loader reads one file, and this would be ", count,
                               " shards (give no shard size)");
  }
  std::vector<std::string> names;
  for (size_t number = 1; number <= count; ++number) {
    names.push_back(text(base, '-', std::setfill('0'), std::setw(5), number, "-of-", std::setw(5),
                         count, ".safetensors"));
  }
  return names;
}

std::string TargetFolder::index_name() const {
  return text(stem_, ".safetensors.index", variant_.empty() ? "" : ".", variant_, ".json");
}

bool TargetFolder::takes(std::string_view file) const {
  return goes_with(file, stem_, listing_.holds_model());
}

std::optional<std::filesystem::path> TargetFolder::old_weights() const {
  std::optional<std::filesystem::path> found;
  for (const WeightsName& each : old_) {
    if (!is_replaced(each) || each.kind == WeightsFileKind::kIndex) continue;
    if (!found || each.stem == stem_) found = path_ / each.name;
  }
  return found;
}

void TargetFolder::remove_old_indexes() const {
  for (const WeightsName& each : old_) {
    if (is_replaced(each) && each.kind == WeightsFileKind::kIndex) remove_file(path_ / each.name);
  }
}

void TargetFolder::remove_old_weights(const std::set<std::string>& written) const {
  for (const WeightsName& each : old_) {
    if (is_replaced(each) && !written.contains(each.name)) remove_file(path_ / each.name);
  }
}

void TargetFolder::warn_of_old_files(const std::set<std::string>& written) const {
  std::string names;
  const auto note = [&](const std::string& name) {
    names += text(names.empty() ? "" : ", ", quote(name));
  };
  for (const WeightsName& each : old_) {
    const bool alike = each.stem == stem_ ||
                       (stem_ == kModelStem && each.stem == "pytorch_model") ||
                       (stem_ == kDiffusersStem && each.stem == kModelStem);
    // transformers applies an adapter that it finds beside a model.
    const bool is_applied = stem_ == kModelStem && each.stem == kAdapterStem;
    if ((alike || is_applied) && !is_replaced(each) && each.kind != WeightsFileKind::kShard)
      note(each.name);
  }
  for (const std::string& name : listing_.names) {
    const bool is_models = is_carried_name(name) && goes_with(name, stem_, true);
    if (replaces_config_ && is_models && !written.contains(name)) note(name);
  }
  if (names.empty()) return;
  warn(text(quote(path_.native()), " keeps older files that a loader may still read: ", names));
}

}  // namespace towline
