#include <algorithm>
#include <fstream>
#include <iomanip>

#include <towline/common/random.hpp>
#include <towline/common/units.hpp>
#include <towline/engine/pool/protocol/record.hpp>
#include <towline/storage/memory/checksum.hpp>

namespace towline::pooling {
namespace {

void check_version(int ours, int theirs) {
  if (ours == theirs) return;
  throw MismatchError("one side's pool protocol is version ", ours, " and the other's is ", theirs,
                      " (run the same Towline on both)");
}

}  // namespace

Encoder versioned() {
  Encoder out;
  out.put(kFormat);
  return out;
}

Decoder past_version(std::string_view bytes) {
  Decoder in(bytes);
  check_version(kFormat, in.get<uint8_t>());
  return in;
}

std::string hex(uint64_t number) {
  return text(std::hex, std::setfill('0'), std::setw(16), number);
}

uint64_t digest_of(std::string_view bytes) {
  Checksum sum;
  sum.add(std::as_bytes(std::span(bytes)));
  return sum.value();
}

std::string NodeRecord::serialize() const {
  return versioned().put(id).put_string(address).put_string(machine).take();
}

NodeRecord NodeRecord::parse(std::string_view bytes) {
  Decoder in = past_version(bytes);
  return {in.get<NodeId>(), std::string(in.get_string()), std::string(in.get_string())};
}

std::string this_machine() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return boot;
}

uint64_t Record::extent_size_for(uint64_t nbytes) {
  return std::max(std::clamp(std::bit_ceil(nbytes / 256), 64 * kKiB, 4 * kMiB),
                  std::bit_ceil(nbytes / kMaxExtents + 1));
}

Record Record::draft(std::string name, const Layout& layout, std::string_view serialized,
                     uint64_t replicas) {
  if (name.empty() || name.size() > kMaxName) {
    throw InvalidArgumentError("a name has 1 to ", kMaxName, " bytes, not ", name.size());
  }
  if (replicas == 0) throw InvalidArgumentError("a version has at least 1 replica");
  const uint64_t size = layout.nbytes();
  return {{std::move(name), 0, layout.entries().size(), size, replicas, replicas},
          random_value<ContentId>(),
          digest_of(serialized),
          extent_size_for(size),
          {},
          static_cast<uint64_t>(std::chrono::system_clock::now().time_since_epoch() /
                                std::chrono::milliseconds(1))};
}

std::string Record::serialize() const {
  Encoder out;
  out.put(kRecordFormat);
  out.put_string(info.name).put(info.version).put(info.tensors).put(info.nbytes).put(info.replicas);
  out.put(content).put(layout_digest).put(extent_size).put(published);
  for (const Holder& holder : holders)
    out.put(holder.id).put_string(holder.address).put(holder.extents);
  return out.take();
}

Record Record::parse(std::string_view bytes) {
  constexpr uint8_t kUndatedFormat = 2;
  Decoder in(bytes);
  const auto format = in.get<uint8_t>();
  if (format != kUndatedFormat) check_version(kRecordFormat, format);
  Record record{{std::string(in.get_string()), in.get<uint64_t>(), in.get<uint64_t>(),
                 in.get<uint64_t>(), in.get<uint64_t>()},
                in.get<ContentId>(),
                in.get<uint64_t>(),
                in.get<uint64_t>(),
                {}};
  if (format != kUndatedFormat) record.published = in.get<uint64_t>();
  const uint64_t replicas = record.info.live_replicas = record.info.replicas;
  bool valid = std::has_single_bit(record.extent_size) && record.extents() <= kMaxExtents;
  uint64_t held = 0;
  while (valid && !in.empty()) {
    record.holders.push_back({in.get<NodeId>(), std::string(in.get_string()), in.get<uint64_t>()});
    valid = record.holders.back().extents <= record.extents();
    held += record.holders.back().extents;
  }
  if (!valid || replicas == 0 || replicas > record.holders.size() ||
      held != replicas * record.extents()) {
    throw FormatError("the pool's record of ", record.describe(), " is damaged");
  }
  return record;
}

}  // namespace towline::pooling
