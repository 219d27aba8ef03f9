#include <algorithm>
#include <fstream>

#include <towline/common/codec.hpp>
#include <towline/common/random.hpp>
#include <towline/common/units.hpp>
#include <towline/engine/pool/protocol/record.hpp>
#include <towline/storage/memory/checksum.hpp>

namespace towline::pooling {
namespace {

uint8_t flags_of(bool first, bool second = false, bool third = false) {
  return (first ? 1 : 0) + (second ? 2 : 0) + (third ? 4 : 0);
}

bool has_flag(unsigned flags, unsigned index) { return (flags >> index & 1U) != 0; }

/// Formats 2 and 3 give each holder a count of extents. The counts lie end to end round the circle.
void parse_counted_shares(Decoder& in, Record& record) {
  for (uint64_t start = 0; !in.empty();) {
    Record::Share share{in.get<NodeId>(), std::string(in.get_string()), {}};
    const uint64_t count = std::min(in.get<uint64_t>(), Record::kMaxExtents + 1);
    share.arc = {static_cast<uint32_t>(start % record.extents()), static_cast<uint32_t>(count)};
    start += count;
    record.shares.push_back(std::move(share));
  }
}

void parse_flags_and_shares(Decoder& in, Record& record) {
  record.epoch = in.get<Epoch>();
  const auto flags = in.get<uint8_t>();
  record.info.durable = has_flag(flags, 0);
  record.spare_copy = has_flag(flags, 1);
  record.adopted = has_flag(flags, 2);
  while (!in.empty()) {
    Record::Share share{in.get<NodeId>(), std::string(in.get_string()), in.get<Arc>()};
    const auto state = in.get<uint8_t>();
    share.survives_restart = has_flag(state, 0);
    share.damaged = has_flag(state, 1);
    record.shares.push_back(std::move(share));
  }
}

}  // namespace

uint64_t digest_of(std::string_view bytes) {
  Checksum sum;
  sum.add(std::as_bytes(std::span(bytes)));
  return sum.value();
}

uint64_t wall_time() {
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::milliseconds(1);
}

std::string NodeRecord::serialize() const {
  return versioned()
      .put(id)
      .put_string(address)
      .put_string(machine)
      .put(capacity)
      .put(disk_capacity)
      .put(flags_of(leaving))
      .take();
}

NodeRecord NodeRecord::parse(std::string_view bytes) {
  Decoder in = past_version(bytes);
  return {in.get<NodeId>(),   std::string(in.get_string()), std::string(in.get_string()),
          in.get<uint64_t>(), in.get<uint64_t>(),           has_flag(in.get<uint8_t>(), 0)};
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
          wall_time()};
}

std::string Record::serialize() const {
  Encoder out;
  out.put(kRecordFormat);
  out.put_string(info.name).put(info.version).put(info.tensors).put(info.nbytes).put(info.replicas);
  out.put(content).put(layout_digest).put(extent_size).put(published);
  out.put(epoch).put(flags_of(info.durable, spare_copy, adopted));
  for (const Share& share : shares) {
    out.put(share.node).put_string(share.address).put(share.arc);
    out.put(flags_of(share.survives_restart, share.damaged));
  }
  return out.take();
}

Record Record::parse(std::string_view bytes) {
  constexpr uint8_t kUndatedFormat = 2;
  Decoder in(bytes);
  const auto format = in.get<uint8_t>();
  if (format < kUndatedFormat || format > kRecordFormat) check_version(kRecordFormat, format);
  Record record{{std::string(in.get_string()), in.get<uint64_t>(), in.get<uint64_t>(),
                 in.get<uint64_t>(), in.get<uint64_t>()},
                in.get<ContentId>(),
                in.get<uint64_t>(),
                in.get<uint64_t>(),
                {}};
  if (format != kUndatedFormat) record.published = in.get<uint64_t>();
  record.info.live_replicas = record.info.replicas;
  if (!std::has_single_bit(record.extent_size) || record.extents() > kMaxExtents ||
      record.info.replicas == 0) {
    throw FormatError("the pool's record of ", record.describe(), " is damaged");
  }
  (format == kRecordFormat ? parse_flags_and_shares : parse_counted_shares)(in, record);
  for (const Share& share : record.shares) record.checked(share.arc);
  return record;
}

Arc Record::checked(Arc arc) const {
  if (arc.first >= extents() || arc.count == 0 || arc.count > extents()) {
    throw FormatError("the pool's record of ", describe(), " is damaged");
  }
  return arc;
}

std::set<std::string> Record::addresses() const {
  std::set<std::string> found;
  for (const Share& share : shares) found.insert(share.address);
  return found;
}

Record Record::where(const std::function<bool(const Share&)>& keep) const {
  Record kept = *this;
  std::erase_if(kept.shares, std::not_fn(keep));
  return kept;
}

}  // namespace towline::pooling
