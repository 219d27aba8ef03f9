#include <nlohmann/json.hpp>

#include <algorithm>
#include <filesystem>
#include <set>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/layout/files/safetensors_header.hpp>

namespace towline {
namespace {

using Json = nlohmann::json;

constexpr const char* kMetadata = "__metadata__";
constexpr const char* kTies = "towline.ties.v1";

/// Lists the keys of the objects at one depth in the order written, which a parsed `Json` forgets.
/// (`ordered_json` remembers it, at a cost that is quadratic in the number of keys.)
class KeyLister final : public Json::json_sax_t {
 public:
  /// Lists the keys of the top-level member `parent`, or the top-level keys if `parent` is empty.
  explicit KeyLister(std::string parent) : parent_(std::move(parent)) {}

  std::vector<std::string> take() { return std::move(keys_); }

  bool key(std::string& name) override {
    if (depth_ == 1) top_ = name;
    if (parent_.empty() ? depth_ == 1 : depth_ == 2 && top_ == parent_) {
      if (!seen_.insert(name).second) throw FormatError("it lists ", quote(name), " twice");
      keys_.push_back(name);
    }
    return true;
  }
  bool start_object(size_t /*size*/) override { return enter(); }
  bool start_array(size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(int64_t /*value*/) override { return true; }
  bool number_unsigned(uint64_t /*value*/) override { return true; }
  bool number_float(double /*value*/, const std::string& /*spelling*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(Json::binary_t& /*value*/) override { return true; }
  bool parse_error(size_t at, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    throw FormatError("its JSON is broken at byte ", at);
  }

 private:
  bool enter() {
    constexpr int kMaxDepth = 64;
    if (++depth_ > kMaxDepth) throw FormatError("its JSON is nested too deeply");
    return true;
  }
  bool leave() {
    --depth_;
    return true;
  }

  std::string parent_;
  std::string top_;
  int depth_ = 0;
  std::set<std::string> seen_;
  std::vector<std::string> keys_;
};

std::vector<std::string> list_keys(std::string_view json, std::string parent = {}) {
  KeyLister lister(std::move(parent));
  Json::sax_parse(json, &lister);
  return lister.take();
}

/// Returns the member `key`, or a JSON null if there is none.
const Json& member(const Json& object, const char* key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

Dims whole_numbers(const Json& tensor, const char* key) {
  const Json& list = member(tensor, key);
  const auto whole = [](const Json& n) {
    return n.is_number_unsigned() && n.get<uint64_t>() <= INT64_MAX;
  };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), whole)) {
    throw FormatError("its ", key, " is not a list of whole numbers");
  }
  return list.get<Dims>();
}

/// PyTorch counts pairs of 4-bit values, where the file counts the values.
bool is_packed_pair(DType dtype) { return dtype.safetensors_name() == "F4"; }

View parse_tensor(const Json& tensor) {
  const Json& name = member(tensor, "dtype");
  if (!name.is_string()) throw FormatError("it has no dtype");
  const auto dtype = DType::from_safetensors(name.get<std::string>());
  if (!dtype) throw FormatError("PyTorch has no dtype for ", quote(name.get<std::string>()));
  Dims shape = whole_numbers(tensor, "shape");
  if (is_packed_pair(*dtype)) {
    if (shape.empty() || shape.back() % 2 != 0) {
      throw FormatError("an F4 tensor's last dimension must be even");
    }
    shape.back() /= 2;
  }
  const Dims offsets = whole_numbers(tensor, "data_offsets");
  if (offsets.size() != 2) throw FormatError("its data_offsets is not a pair");
  View view = View::contiguous(*dtype, std::move(shape), offsets[0]);
  if (view.region().end() != static_cast<uint64_t>(offsets[1])) {
    throw FormatError("its shape needs ", view.region().size, " bytes, but its data_offsets are ",
                      format_dims(offsets));
  }
  return view;
}

void check_coverage(const std::vector<Layout::Entry>& tensors, uint64_t data_size) {
  std::vector<std::pair<Region, std::string_view>> regions;
  regions.reserve(tensors.size());
  for (const auto& [name, view] : tensors) regions.emplace_back(view.region(), name);
  std::ranges::sort(regions);
  uint64_t end = 0;
  for (const auto& [region, name] : regions) {
    if (region.start != end) {
      throw FormatError("tensor ", quote(name),
                        region.start < end ? " overlaps another" : " follows a gap");
    }
    end = region.end();
  }
  if (end != data_size) {
    throw FormatError(end > data_size ? "it is cut short" : "bytes follow its last tensor",
                      ": the header describes ", end, " bytes of data and the file holds ",
                      data_size);
  }
}

/// Returns the members of `object` that are strings, or none if it is not an object.
std::map<std::string, std::string> string_members(const Json& object) {
  std::map<std::string, std::string> strings;
  if (!object.is_object()) return strings;
  for (const auto& item : object.items()) {
    if (item.value().is_string()) strings[item.key()] = item.value();
  }
  return strings;
}

std::string json_string(const std::string& value) {
  try {
    return Json(value).dump();
  } catch (const Json::type_error&) {
    throw InvalidArgumentError("the name ", quote(value), " is not UTF-8");
  }
}

std::string serialize_tensor(const Layout::Entry& tensor) {
  const auto& [name, view] = tensor;
  Dims shape = view.shape;
  if (name == kMetadata) throw InvalidArgumentError("safetensors reserves the name ", quote(name));
  if (view.dtype.safetensors_name().empty() || (is_packed_pair(view.dtype) && shape.empty())) {
    throw InvalidArgumentError("safetensors cannot hold tensor ", quote(name), " of dtype ",
                               view.dtype.name(), " (view it as another dtype)");
  }
  if (is_packed_pair(view.dtype)) shape.back() *= 2;
  const Json fields{{"dtype", view.dtype.safetensors_name()},
                    {"shape", shape},
                    {"data_offsets", {view.offset, view.region().end()}}};
  return text(json_string(name), ':', fields.dump());
}

}  // namespace

SafetensorsHeader SafetensorsHeader::parse(std::string_view json, uint64_t data_size) {
  const std::vector<std::string> names = list_keys(json);
  const Json root = Json::parse(json);
  if (!root.is_object()) throw FormatError("its header is not a JSON object");
  SafetensorsHeader header;
  for (const std::string& name : names) {
    if (name == kMetadata) continue;
    try {
      header.tensors.push_back({name, parse_tensor(root.at(name))});
    } catch (const Error& error) {
      throw FormatError("tensor ", quote(name), ": ", error.what());
    }
  }
  check_coverage(header.tensors, data_size);
  header.metadata = string_members(member(root, kMetadata));
  // Ties are a hint, which the loader checks against the bytes. An unreadable list is ignored.
  if (const auto ties = header.metadata.extract(kTies)) {
    header.ties = string_members(Json::parse(ties.mapped(), nullptr, false));
  }
  return header;
}

std::string SafetensorsHeader::serialize() const {
  std::string listed;
  for (const Layout::Entry& tensor : tensors) listed += text(',', serialize_tensor(tensor));
  std::map<std::string, std::string> stated = metadata;
  stated.emplace("format", "pt");
  stated.erase(kTies);
  if (!ties.empty()) stated[kTies] = Json(ties).dump();
  std::string pairs;
  for (const auto& [key, value] : stated) {
    pairs += text(pairs.empty() ? "" : ",", json_string(key), ':', json_string(value));
  }
  std::string json = text('{', json_string(kMetadata), ":{", pairs, '}', listed, '}');
  json.resize(align_up(json.size(), sizeof(uint64_t)), ' ');
  if (json.size() > kMaxSize) {
    throw InvalidArgumentError("the header of ", tensors.size(),
                               " tensors is above the format's limit (save smaller shards)");
  }
  return json;
}

ShardIndex parse_shard_index(std::string_view json) {
  if (json.starts_with("\xff\xfe") || json.starts_with("\xfe\xff")) {
    throw FormatError("it is in UTF-16 (save it as UTF-8)");
  }
  const std::vector<std::string> names = list_keys(json, "weight_map");
  const Json root = Json::parse(json);
  const Json& files = member(root, "weight_map");
  if (!files.is_object()) throw FormatError("it has no weight_map");
  ShardIndex index;
  for (const std::string& name : names) {
    const auto file = files.find(name);
    if (file == files.end() || !file->is_string()) {
      throw FormatError("it names no file for ", quote(name));
    }
    auto spelled = file->get<std::string>();
    std::ranges::replace(spelled, '\\', '/');  // Windows separates folders with a backslash.
    const std::filesystem::path path = spelled;
    if (path.empty() || path.is_absolute() || std::count(path.begin(), path.end(), "..") != 0 ||
        path.native().find('\0') != std::string::npos) {
      throw FormatError("the shard ", quote(path.native()), " is outside its folder");
    }
    index.emplace_back(name, path);
  }
  return index;
}

std::string serialize_shard_index(const ShardIndex& index, uint64_t total_size) {
  std::string listed;
  for (const auto& [name, file] : index) {
    listed += text(listed.empty() ? "" : ",", "\n    ", json_string(name), ": ", json_string(file));
  }
  return text("{\n  \"metadata\": {\"total_size\": ", total_size, "},\n  \"weight_map\": {", listed,
              "\n  }\n}\n");
}

}  // namespace towline
