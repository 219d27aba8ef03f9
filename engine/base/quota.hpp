#pragma once

#include <memory>
#include <mutex>
#include <string>

namespace towline::pooling {

/// A node's memory or disk at one moment, in bytes.
struct QuotaUsage {
  uint64_t capacity = 0;
  /// `used` can exceed the capacity, after a restart with a smaller one.
  uint64_t used = 0;
  /// The part of `used` that can be freed for a new version.
  uint64_t reclaimable = 0;

  uint64_t free() const { return capacity - std::min(used, capacity); }
  /// Returns the bytes that a new version could have, once everything reclaimable had been freed.
  uint64_t available() const { return capacity - std::min(used - reclaimable, capacity); }
};

/// Counts a node's use of memory or disk against its capacity. A node has one for each, and charges
/// them for the shares and store slabs that it holds. Any thread may use it.
class Quota {
 public:
  /// Owns some of the capacity, alone or with the charges that share it. The last of them gives it
  /// back when it is destroyed.
  class Charge {
   public:
    Charge(const Charge&) = delete;
    Charge& operator=(const Charge&) = delete;
    ~Charge();

    /// The bytes count as reclaimable only while all of their charges say that they are.
    void set_reclaimable(bool reclaimable);

    /// Returns another charge for the same bytes, which is not reclaimable.
    std::unique_ptr<Charge> share() const;
    bool is_shared() const;

   private:
    friend class Quota;
    /// The quota's lock guards this.
    struct ChargedBytes {
      uint64_t size = 0;
      size_t charges = 0;
      size_t reclaimable_charges = 0;
    };

    Charge(Quota& quota, std::shared_ptr<ChargedBytes> bytes)
        : quota_(quota), bytes_(std::move(bytes)) {}
    /// Gives the charge a new state, and updates the quota's totals. The caller holds its lock.
    void update(bool is_held, bool reclaimable);

    Quota& quota_;
    const std::shared_ptr<ChargedBytes> bytes_;
    bool is_held_ = false;
    bool reclaimable_ = false;
  };
  using ChargePtr = std::unique_ptr<Charge>;

  enum class Medium : uint8_t { kMemory, kDisk };

  /// The quota must outlive its charges.
  Quota(Medium medium, uint64_t capacity) : medium_(medium), usage_{capacity} {}

  Medium medium() const { return medium_; }
  QuotaUsage room() const;

  /// Charges `size` bytes, or returns null if that many are not free.
  ChargePtr try_take(uint64_t size) { return charge(size, true); }
  /// Charges `size` bytes, or throws a ResourceError that says that `name` does not fit.
  ChargePtr take(const std::string& name, uint64_t size);
  /// Charges for bytes that are in use already, even beyond the capacity.
  ChargePtr count(uint64_t size) { return charge(size, false); }

 private:
  ChargePtr charge(uint64_t size, bool only_if_free);

  const Medium medium_;
  mutable std::mutex mutex_;
  QuotaUsage usage_;
};

}  // namespace towline::pooling
