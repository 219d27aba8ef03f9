#pragma once

#include <map>

#include <towline/engine/pool/node/share_file.hpp>
#include <towline/engine/pool/protocol/coverage.hpp>
#include <towline/engine/pool/protocol/requests.hpp>
#include <towline/transport/agent.hpp>

namespace towline::pooling {

/// Bytes in a node's memory. They are revoked, freed and given back to the quota, in that order.
struct ResidentMemory {
  /// New memory, which peers on this host can map unless it is small.
  static std::unique_ptr<ResidentMemory> allocate(uint64_t size, Quota::ChargePtr charge);

  std::span<std::byte> bytes() const;
  /// Exposes `memory` under `name`, and keeps the grant.
  void expose(const Agent& agent, std::string name, bool writable = false) {
    grant = agent.expose(std::move(name), TensorSet::of_bytes(memory), writable);
  }

  Quota::ChargePtr charge;
  Memory memory;
  std::optional<Grant> grant = {};
  std::optional<Transfer> filling = {};
};

/// A node's copy of one arc of a version. It is in memory, on disk, or both.
struct HeldCopy {
  /// False while a publisher is writing it.
  bool sealed = true;
  /// True while the node is making sure that it may drop it.
  bool retiring = false;
  ShareRole role = ShareRole::kReplica;
  /// When it got that role, and when it last gave its memory to another version.
  Clock::time_point role_since = {};
  std::optional<Clock::time_point> paged_out = {};
  /// The table sets it from the Resident.
  std::optional<Memory> memory = {};
  std::shared_ptr<ShareFile> file = {};
  /// For a checkpoint that the node was started with: whether its files are still the same.
  std::function<bool()> can_reread = {};
  /// Where it goes in the record, until it is there.
  std::optional<CopySpec> copy_spec = {};

  bool is_on_disk() const { return file && !file->is_damaged(); }
  bool is_damaged() const { return !memory && file && file->is_damaged(); }
};

/// What a node has of one version or draft.
struct HeldVersion {
  /// As the directory last had it. The number is 0 for a draft, and after a removal.
  std::shared_ptr<const VersionRecord> record;
  /// Null if the node has only gathered the version for mapping.
  std::shared_ptr<const std::string> layout = {};
  std::map<Arc, HeldCopy> copies = {};
  /// Since when the version has lacked copies, if this node is the one to see to that.
  std::optional<Clock::time_point> short_since = {};

  static HeldVersion of(VersionRecord record, std::string layout) {
    return {std::make_shared<const VersionRecord>(std::move(record)),
            std::make_shared<const std::string>(std::move(layout))};
  }

  /// For a file of the share on `arc`.
  ShareFileHeader header(Arc arc) const { return {*record, *layout, arc}; }
};

/// Says what an eviction takes from a share. Kinds that cost less come first.
enum class EvictionKind : uint8_t {
  kNeedless,  ///< It leaves this medium only: a durable spare's memory, or another share's file.
  kSpare,     ///< The whole share goes.
  kCached,    ///< A durable replica leaves the memory, and is served from disk.
};

/// A share that can give its room in memory, or on disk, to a new version. The least goes first.
struct EvictionCandidate {
  EvictionKind kind;
  uint64_t published;
  ContentId content;
  Arc arc;

  auto operator<=>(const EvictionCandidate&) const = default;
};

/// Everything that a node holds. Its callers work on copies of the holdings, and do slow things
/// outside its lock. Any thread may use it.
class ShareTable {
 public:
  /// Adds a share of `version`, whose other copies are ignored. If the node has that share already,
  /// the new one is freed.
  void add(HeldVersion version, Arc arc, HeldCopy copy, std::unique_ptr<ResidentMemory> resident);

  std::optional<HeldVersion> find(ContentId content) const;
  /// Those that `wanted` accepts, the earliest published first. It is called under the lock.
  std::vector<HeldVersion> select(const std::function<bool(const HeldVersion&)>& wanted) const;
  /// The same for those with a copy that `wanted` accepts. They come with only such copies.
  std::vector<HeldVersion> select_copies(
      const std::function<bool(const VersionRecord&, const HeldCopy&)>& wanted) const;
  std::vector<ContentId> contents_in(uint8_t bucket) const;
  std::optional<EvictionCandidate> next_victim(Quota::Medium medium,
                                               const std::optional<EvictionCandidate>& after) const;
  /// The contents whose shares have changed since the last call.
  std::set<ContentId> take_touched();
  void touch(ContentId content);
  /// The memory that each name's versions and drafts take.
  std::map<std::string, uint64_t> bytes_by_name() const;

  // These two call `change` under the lock, unless what it would change is gone.
  void edit(ContentId content, const std::function<void(HeldVersion&)>& change);
  bool edit(ContentId content, Arc arc, const std::function<void(HeldCopy&)>& change);

  /// Gives a share other memory, or none, and returns what it had. If the share is gone, it returns
  /// `resident`.
  std::unique_ptr<ResidentMemory> exchange(ContentId content, Arc arc,
                                           std::unique_ptr<ResidentMemory> resident);

  /// A copy of the whole version that processes on this host can map.
  struct MappableCopy {
    std::string grant;
    Event filled;
  };
  std::optional<MappableCopy> find_mappable(ContentId content) const;
  /// Replaces the copy that was gathered for that.
  void set_gathered(const VersionRecord& record, std::unique_ptr<ResidentMemory> whole);

  // These delete the files too.
  void drop(ContentId content);
  void drop(ContentId content, Arc arc);
  /// Forgets a version of which nothing is held any more.
  void drop_if_empty(ContentId content);

 private:
  struct VersionEntry {
    HeldVersion version;
    std::map<Arc, std::unique_ptr<ResidentMemory>> residents = {};
    std::unique_ptr<ResidentMemory> whole = {};
    /// Its members of `victims_`.
    std::vector<std::pair<Quota::Medium, EvictionCandidate>> victims = {};
  };

  /// Brings each copy's `memory` up to date, and what may be evicted.
  void refresh(VersionEntry& entry);
  void forget_victims(VersionEntry& entry);

  mutable std::mutex mutex_;
  std::map<ContentId, VersionEntry> entries_;
  std::map<Quota::Medium, std::set<EvictionCandidate>> victims_;
  std::set<ContentId> touched_;
};

}  // namespace towline::pooling
