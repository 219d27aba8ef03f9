// This fuzzes the parsers of a safetensors file and of a shard index.

#include <sys/mman.h>

#include <towline/common/codec.hpp>
#include <towline/common/descriptor.hpp>
#include <towline/storage/layout/files/safetensors_header.hpp>
#include <towline/storage/layout/safetensors.hpp>

#include "fuzz/target.hpp"

namespace towline::fuzz {
namespace {

void load(std::string_view bytes) {
  static const Descriptor kFile(::memfd_create("fuzz", MFD_CLOEXEC));
  require(::ftruncate(kFile.get(), 0) == 0 &&
              ::pwrite(kFile.get(), bytes.data(), bytes.size(), 0) == std::ssize(bytes),
          "the file can be written");
  accepts([&] {
    const TensorSet tensors = load_safetensors(text("/proc/self/fd/", kFile.get()));
    for (const Layout::Entry& entry : tensors.layout().entries()) {
      const std::span held = tensors.bytes(entry.name);
      require(bytes.find({reinterpret_cast<const char*>(held.data()), held.size()}) !=
                  std::string_view::npos,
              "a tensor's bytes are the file's");
    }
  });
}

}  // namespace

void exercise(std::string_view input) {
  load(input);
  // The input is tried again with the header's length corrected, since few mutations leave it
  // valid.
  if (const size_t end = input.find('\xff'); end != std::string_view::npos) {
    load(encode(input.substr(0, end)).append(input.substr(end + 1)));
  }
  accepts([&] {
    for (const auto& [name, file] : parse_shard_index(input)) {
      const std::filesystem::path path = std::filesystem::path(file).lexically_normal();
      require(path.is_relative() && !path.empty() && *path.begin() != "..",
              "a shard is in its folder");
    }
  });
}

std::vector<std::string> seeds() {
  const DType half = DType::named("bfloat16");
  const std::string header = SafetensorsHeader{
      {{"a", View::contiguous(half, {2, 2})},
       {"tied", View::contiguous(half, {2, 2}, 8)},
       {"scalar", View::contiguous({}, {}, 16)},
       {"empty", View::contiguous({}, {0}, 17)}},
      {{"tied", "a"}}}.serialize();
  const std::string data = "12345678123456789";
  return {encode(header) + data, header + '\xff' + data,
          R"({"x":{"dtype":"F4","shape":[2,4],"data_offsets":[0,4]},"__metadata__":null})"
          "\xff"
          "1234",
          serialize_shard_index({{"a", "one.safetensors"}, {"b", "sub/two.safetensors"}}, 17)};
}

}  // namespace towline::fuzz
