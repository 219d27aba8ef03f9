#pragma once

#include <map>
#include <mutex>

#include <towline/engine/pool/client/fetcher.hpp>

namespace towline::pooling {

/// What one node holds, within its capacity. Any thread may use it.
class Shelf {
 public:
  Shelf(Agent agent, uint64_t capacity) : agent_(std::move(agent)), capacity_(capacity) {}

  uint64_t capacity() const { return capacity_; }
  uint64_t free() const;
  /// Takes `size` of the capacity for `name`, until the result is dropped. Throws ResourceError.
  std::shared_ptr<void> charge(const std::string& name, uint64_t size);

  /// Makes a share of `size` bytes, and exposes it for writing. Throws ResourceError.
  void reserve(const Record& record, std::string layout, uint64_t size);
  /// Makes it read-only, for good.
  void seal(ContentId content);
  /// Takes `memory`, which is the whole version, as a sealed share.
  void adopt(const Record& record, std::string layout, Memory memory);

  /// Throws NotFoundError.
  std::string layout(ContentId content) const;

  /// A copy of the whole version that processes on this host can map.
  struct Whole {
    std::string grant;
    Event filled;
  };
  /// Begins to fetch one, unless there is one.
  Whole gather(const Record& record, Fetcher& fetcher);

  std::vector<Record> records() const;
  /// The capacity that each name's versions and drafts take.
  std::map<std::string, uint64_t> bytes_by_name() const;
  void set_number(ContentId content, uint64_t number);
  void drop(ContentId content);

 private:
  /// Destroyed in this order: revoked, freed, and given back to the capacity.
  struct Stock {
    std::shared_ptr<void> room;
    Memory memory;
    std::optional<Grant> grant;
    std::optional<Transfer> filling;
  };

  struct Holding {
    Record record;
    std::string layout;
    std::unique_ptr<Stock> share;
    std::unique_ptr<Stock> whole;
  };

  std::unique_ptr<Stock> make_room(const Record& record, uint64_t size);
  void add_share(const Record& record, std::string layout, std::unique_ptr<Stock> share);
  std::optional<Whole> find_whole(const Record& record) const;

  const Agent agent_;
  const uint64_t capacity_;
  std::atomic<uint64_t> used_ = 0;
  /// Held through `gather`, so that processes which ask together get one copy.
  std::mutex gathering_;
  mutable std::mutex mutex_;
  std::map<ContentId, Holding> holdings_;
};

}  // namespace towline::pooling
