#include <towline/common/codec.hpp>
#include <towline/common/units.hpp>
#include <towline/storage/layout/files/shard_file.hpp>

namespace towline {
namespace {

template <class Parse>
auto parse_file(const std::filesystem::path& path, Parse parse) {
  try {
    return parse();
  } catch (const FormatError& error) {
    throw FormatError("cannot load ", quote(path.native()), ": ", error.what());
  }
}

void refuse_lookalikes(std::string_view start) {
  if (start.starts_with("version https://git-lfs")) {
    throw FormatError("it is a Git LFS pointer, not the data (run `git lfs pull`)");
  }
  if (start.starts_with("PK\x03\x04") && !start.substr(4).starts_with(std::string(4, '\0'))) {
    throw FormatError("it is a zip archive, as torch.save writes; only safetensors is read");
  }
}

}  // namespace

ShardFile::ShardFile(const std::filesystem::path& path) : file_(path) {
  SafetensorsHeader header = parse_file(path, [&] { return read_header(); });
  ties_ = std::move(header.ties);
  metadata_ = std::move(header.metadata);
  layout_ = Layout(std::move(header.tensors));
}

SafetensorsHeader ShardFile::read_header() {
  constexpr uint64_t kPrefix = sizeof(uint64_t);
  const std::string start = file_.read(0, std::min<uint64_t>(file_.size(), 32));
  refuse_lookalikes(start);
  if (start.size() < kPrefix) throw FormatError("it is cut short, at ", start.size(), " bytes");
  const auto size = decode<uint64_t>(start);
  if (size > SafetensorsHeader::kMaxSize) {
    throw FormatError("it is not a safetensors file: its header would be ", format_bytes(size));
  }
  data_ = kPrefix + size;
  if (data_ > file_.size()) throw FormatError("it is cut short, inside its header");
  return SafetensorsHeader::parse(file_.read(kPrefix, size), file_.size() - data_);
}

ShardIndex read_shard_index(const std::filesystem::path& path) {
  const InputFile input(path);
  return parse_file(path, [&] {
    if (input.size() > SafetensorsHeader::kMaxSize) throw FormatError("it is too large an index");
    const std::string json = input.read(0, input.size());
    refuse_lookalikes(json);
    return parse_shard_index(json);
  });
}

}  // namespace towline
