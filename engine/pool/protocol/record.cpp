#include <algorithm>
#include <fstream>

#include <towline/common/codec.hpp>
#include <towline/common/random.hpp>
#include <towline/common/units.hpp>
#include <towline/engine/pool/protocol/record.hpp>

namespace towline::pooling {
namespace {

/// A stored record of every format begins with these fields.
struct RecordPrefix {
  uint8_t format;
  std::string name;
  uint64_t version, tensors, nbytes, replicas;
  ContentId content;
  uint64_t layout_digest, extent_size;
};

/// Formats 2 and 3 store a share like this. Its arc begins where the previous share's arc ends.
struct CountedShare {
  NodeId node;
  std::string address;
  uint64_t count;
};

/// Format 4 stores a share like this.
struct StoredShare {
  NodeId node;
  std::string address;
  Arc arc;
  uint8_t flags;
};

/// These fields follow the prefix in format 3. Format 2 has only the shares.
struct RecordBodyV3 {
  uint64_t published;
  Trailing<CountedShare> shares;
};

/// These fields follow the prefix in format 4.
struct RecordBodyV4 {
  uint64_t published;
  Epoch epoch;
  uint8_t flags;
  Trailing<StoredShare> shares;
};

struct StoredTag {
  std::string key;
  std::string value;
};

/// In format 5, these fields come between the prefix and those of format 4.
struct RecordAdditionsV5 {
  bool delta;
  ContentId previous;
  std::vector<StoredTag> tags;
};

uint8_t flags_of(bool first, bool second, bool third = false) {
  return (first ? 1 : 0) + (second ? 2 : 0) + (third ? 4 : 0);
}

bool has_flag(unsigned flags, unsigned index) { return (flags >> index & 1U) != 0; }

void set_body(VersionRecord& record, RecordBodyV3 body) {
  record.published = body.published;
  uint64_t start = 0;
  for (auto& [node, address, stored_count] : body.shares) {
    const uint64_t count = std::min(stored_count, VersionRecord::kMaxExtents + 1);
    const Arc arc{static_cast<uint32_t>(start % record.extents()), static_cast<uint32_t>(count)};
    record.shares.push_back({node, std::move(address), record.checked(arc)});
    start += count;
  }
}

void set_body(VersionRecord& record, RecordBodyV4 body) {
  record.published = body.published;
  record.epoch = body.epoch;
  record.info.durable = has_flag(body.flags, 0);
  record.spare_copy = has_flag(body.flags, 1);
  record.adopted = has_flag(body.flags, 2);
  for (auto& [node, address, arc, flags] : body.shares) {
    record.shares.push_back(
        {node, std::move(address), record.checked(arc), has_flag(flags, 0), has_flag(flags, 1)});
  }
}

}  // namespace

uint64_t wall_time() {
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::milliseconds(1);
}

std::string NodeRecord::serialize() const {
  return std::apply([](const auto&... fields) { return encode(FormatHeader(), fields...); },
                    boost::pfr::structure_tie(*this));
}

NodeRecord NodeRecord::parse(std::string_view bytes) {
  Decoder in(bytes);
  in.get<FormatHeader>().check();
  NodeRecord node;
  boost::pfr::for_each_field(node, [&]<class Field>(Field& field) { field = in.get<Field>(); });
  return node;
}

std::string this_machine() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return boot;
}

uint64_t VersionRecord::extent_size_for(uint64_t nbytes) {
  return std::max(std::clamp(std::bit_ceil(nbytes / 256), 64 * kKiB, 4 * kMiB),
                  std::bit_ceil(nbytes / kMaxExtents + 1));
}

VersionRecord VersionRecord::draft(std::string name, const Layout& layout,
                                   std::string_view serialized, uint64_t replicas) {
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

std::string VersionRecord::serialize() const {
  RecordBodyV4 body{published, epoch, flags_of(info.durable, spare_copy, adopted), {}};
  for (const auto& [node, address, arc, survives_restart, damaged] : shares) {
    body.shares.push_back({node, address, arc, flags_of(survives_restart, damaged)});
  }
  RecordPrefix prefix{kRecordFormat, info.name, info.version,  info.tensors, info.nbytes,
                      info.replicas, content,   layout_digest, extent_size};
  if (!delta && info.tags.empty()) {
    prefix.format = 4;
    return encode(prefix, body);
  }
  RecordAdditionsV5 additions{delta, previous, {}};
  for (const auto& [key, value] : info.tags) additions.tags.push_back({key, value});
  return encode(prefix, additions, body);
}

VersionRecord VersionRecord::parse(std::string_view bytes) {
  const auto format = decode<uint8_t>(bytes);
  if (format < 2 || format > kRecordFormat) check_version(kRecordFormat, format);
  Decoder in(bytes);
  auto [_, name, version, tensors, nbytes, replicas, content, digest, extent_size] =
      in.get<RecordPrefix>();
  VersionRecord record{{std::move(name), version, tensors, nbytes, replicas, replicas},
                       content,
                       digest,
                       extent_size,
                       {}};
  record.check(std::has_single_bit(extent_size) && record.extents() <= kMaxExtents && replicas > 0);
  if (format == 2) set_body(record, RecordBodyV3{0, in.get<Trailing<CountedShare>>()});
  if (format == 3) set_body(record, in.get<RecordBodyV3>());
  if (format == 5) {
    auto [delta, previous, tags] = in.get<RecordAdditionsV5>();
    record.delta = delta;
    record.previous = previous;
    for (auto& [key, value] : tags) record.info.tags.emplace(std::move(key), std::move(value));
  }
  if (format >= 4) set_body(record, in.get<RecordBodyV4>());
  return record;
}

void VersionRecord::check(bool sound) const {
  if (!sound) throw FormatError("the pool's record of ", describe(), " is damaged");
}

Arc VersionRecord::checked(Arc arc) const {
  check(arc.first < extents() && arc.count > 0 && arc.count <= extents());
  return arc;
}

std::set<std::string> VersionRecord::addresses() const {
  std::set<std::string> found;
  for (const Share& share : shares) found.insert(share.address);
  return found;
}

VersionRecord VersionRecord::where(const std::function<bool(const Share&)>& keep) const {
  VersionRecord kept = *this;
  std::erase_if(kept.shares, std::not_fn(keep));
  return kept;
}

}  // namespace towline::pooling
