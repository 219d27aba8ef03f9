#pragma once

#include <map>

#include <towline/engine/pool/node/share_file.hpp>
#include <towline/engine/pool/protocol/coverage.hpp>
#include <towline/engine/pool/protocol/requests.hpp>
#include <towline/transport/agent.hpp>

namespace towline::pooling {

struct ChangeLog;

[[noreturn]] void throw_draft_freed();

/// Owns bytes in a node's memory. Destruction revokes the grant, frees the bytes and gives them
/// back to the quota, in that order.
struct ResidentMemory {
  /// Allocates memory that peers on this host can map, unless it is small.
  static std::unique_ptr<ResidentMemory> allocate(uint64_t size, Quota::ChargePtr charge);

  /// Returns the bytes of memory that is in one piece.
  std::span<std::byte> bytes() const;
  /// Exposes `memory` under `name`, and keeps the grant.
  void expose(const Agent& agent, std::string name, bool writable = false) {
    grant = agent.expose(std::move(name), TensorSet::of_bytes(memory), writable);
  }

  Quota::ChargePtr charge;
  Memory memory;
  std::optional<Grant> grant = {};
  /// For a gathered copy, this is the read that fills it.
  std::optional<Transfer> filling = {};
  /// The charges for those allocations of `memory` that belong to the version's base too.
  std::map<const Allocation*, Quota::ChargePtr> shared_charges = {};
};

/// Describes a node's copy of one arc of a version. The copy is in memory, on disk, or both.
struct HeldCopy {
  /// False while a publisher is writing the copy.
  bool sealed = true;
  /// True while the node is asking other nodes whether it may drop the copy.
  bool retiring = false;
  ShareRole role = ShareRole::kReplica;
  /// These say when the copy got its role, and when it was last evicted from memory.
  Clock::time_point role_since = {};
  std::optional<Clock::time_point> paged_out = {};
  /// ShareTable sets this from the copy's ResidentMemory.
  std::optional<Memory> memory = {};
  std::shared_ptr<ShareFile> file = {};
  /// For a checkpoint that the node was started with, this returns true while its files are
  /// unchanged.
  std::function<bool()> can_reread = {};
  /// This says where a new copy goes in the record. It is cleared once the copy is listed.
  std::optional<CopySpec> copy_spec = {};

  bool is_on_disk() const { return file && !file->is_damaged(); }
  bool is_damaged() const { return !memory && file && file->is_damaged(); }
};

/// Describes what a node has of one version or draft.
struct HeldVersion {
  /// This is the record as the directory last had it. The number is 0 for a draft or after a
  /// removal.
  std::shared_ptr<const VersionRecord> record;
  /// The layout is null if the node has only gathered the version for mapping.
  std::shared_ptr<const std::string> layout = {};
  std::map<Arc, HeldCopy> copies = {};
  /// The version has lacked copies since this time. Only the node that is to repair it sets this.
  std::optional<Clock::time_point> short_since = {};

  /// The changes that led to this version. `change_log_of` sets it.
  std::shared_ptr<const ChangeLog> changes = {};
  /// True for a draft that began as a copy of its previous version.
  bool takes_changes = false;

  static HeldVersion of(VersionRecord record, std::string layout) {
    return {std::make_shared<const VersionRecord>(std::move(record)),
            std::make_shared<const std::string>(std::move(layout))};
  }

  /// Returns the header for a file of the share on `arc`.
  ShareFileHeader header(Arc arc) const { return {*record, *layout, arc}; }
};

/// Says what an eviction takes from a share. Kinds that cost less come first.
enum class EvictionKind : uint8_t {
  kNeedless,  ///< A durable spare loses its memory, or a share that is not durable its file.
  kSpare,     ///< The whole share goes.
  kCached,    ///< A durable replica leaves the memory, and is served from disk.
};

/// Names a share that can give its room in memory, or on disk, to a new version. Candidates are
/// evicted in sorted order: by kind, and then the oldest first.
struct EvictionCandidate {
  EvictionKind kind;
  uint64_t published;
  ContentId content;
  Arc arc;

  auto operator<=>(const EvictionCandidate&) const = default;
};

/// Lists everything that a node holds. Every part of the node uses it through NodeContext, from any
/// thread. Callers get copies of the entries, so that they do slow things outside its lock.
class ShareTable {
 public:
  /// Adds a share of `version`, and ignores `version.copies`. If the node has that share already,
  /// the new one is freed.
  void add(HeldVersion version, Arc arc, HeldCopy copy, std::unique_ptr<ResidentMemory> resident);

  std::optional<HeldVersion> find(ContentId content) const;
  /// Returns the versions that `wanted` accepts, the oldest first. `wanted` runs under the lock.
  std::vector<HeldVersion> select(const std::function<bool(const HeldVersion&)>& wanted) const;
  /// Returns the versions with a copy that `wanted` accepts, each with only those copies.
  std::vector<HeldVersion> select_copies(
      const std::function<bool(const VersionRecord&, const HeldCopy&)>& wanted) const;
  /// Returns the held contents for which `keys::bucket_of` gives `bucket`.
  std::vector<ContentId> contents_in(uint8_t bucket) const;
  /// Returns the first candidate for eviction from `medium`, or the one that follows `after`.
  std::optional<EvictionCandidate> next_victim(Quota::Medium medium,
                                               const std::optional<EvictionCandidate>& after) const;
  /// Returns the contents whose shares have changed since the last call.
  std::set<ContentId> take_touched();
  void touch(ContentId content);
  /// Returns how much memory each name's versions and drafts take.
  std::map<std::string, uint64_t> bytes_by_name() const;

  // These two call `change` under the lock, unless what it would change is gone.
  void edit(ContentId content, const std::function<void(HeldVersion&)>& change);
  bool edit(ContentId content, Arc arc, const std::function<void(HeldCopy&)>& change);

  /// Gives a share other memory, or none, and returns what it had. If the share is gone, it returns
  /// `resident`.
  std::unique_ptr<ResidentMemory> exchange(ContentId content, Arc arc,
                                           std::unique_ptr<ResidentMemory> resident);

  /// Returns a new charge for one allocation of a version's memory, or null if it no longer has
  /// that. Another share may use the allocation for as long as it holds the charge.
  Quota::ChargePtr share_charge(ContentId content, const Allocation& allocation);
  /// Returns the versions that have memory in common with another.
  std::vector<ContentId> list_sharing_memory() const;

  /// Names a copy of the whole version that processes on this host can map.
  struct MappableCopy {
    std::string grant;
    Event filled;
  };
  std::optional<MappableCopy> find_mappable(ContentId content) const;
  /// Replaces the whole copy that was gathered for mapping.
  void set_gathered(const VersionRecord& record, std::unique_ptr<ResidentMemory> whole);

  // These two delete the shares' files too.
  void drop(ContentId content);
  void drop(ContentId content, Arc arc);
  /// Forgets a version of which nothing is held any more.
  void drop_if_empty(ContentId content);

 private:
  struct VersionEntry {
    HeldVersion version;
    std::map<Arc, std::unique_ptr<ResidentMemory>> residents = {};
    std::unique_ptr<ResidentMemory> whole = {};
    /// These are this version's entries in `victims_`.
    std::vector<std::pair<Quota::Medium, EvictionCandidate>> victims = {};
  };

  /// Updates each copy's `memory`, and the version's candidates for eviction.
  void refresh(VersionEntry& entry);
  void forget_victims(VersionEntry& entry);

  mutable std::mutex mutex_;
  std::map<ContentId, VersionEntry> entries_;
  std::map<Quota::Medium, std::set<EvictionCandidate>> victims_;
  std::set<ContentId> touched_;
};

}  // namespace towline::pooling
