#pragma once

#include <map>
#include <vector>

#include <towline/storage/layout/view.hpp>
#include <towline/storage/memory/memory.hpp>
#include <towline/storage/memory/run.hpp>

namespace towline {

/// Bytes that are contiguous on both sides.
struct Piece {
  uint64_t source = 0;
  uint64_t destination = 0;
  uint64_t size = 0;
};

/// A plan says which bytes go where, as offsets into two Memories.
class Plan {
 public:
  /// A plan holds at most this many runs, which take 768 MiB. Adding more throws ResourceError.
  static constexpr uint64_t kMaxRuns = uint64_t{1} << 24U;

  /// Adds a run, and joins it to the last one where they are adjacent on both sides.
  /// They may also be joined across `padding`: destination bytes that are free to overwrite.
  void add(const Run& run, Region padding = {});

  /// Adds the runs that copy `source` to `destination`, which has the same shape and dtype. The
  /// runs follow the destination's order, unless the copy transposes. A dimension that is expanded
  /// in the destination is copied once.
  void add(const View& source, const View& destination, Region padding = {});

  /// Says where one side's rows lie, in bytes from row 0.
  struct RowSteps {
    const int64_t* listed;  ///< The rows' indices. Null means 0, 1, 2 and so on.
    uint64_t stride;

    uint64_t at(uint64_t index) const {
      return (listed == nullptr ? index : listed[index]) * stride;
    }
  };

  /// Adds `count` copies of the plan for row 0, each moved to its row on both sides.
  void add_rows(const Plan& row, uint64_t count, RowSteps source, RowSteps destination);

  /// Makes room for `count` times `each` more runs, or throws before any is added if they would
  /// exceed `kMaxRuns`. Growing the list in steps would cost more than planning scattered rows
  /// does.
  void reserve(uint64_t count, uint64_t each = 1);

  const std::vector<Run>& runs() const { return runs_; }
  uint64_t nbytes() const { return nbytes_; }

  /// True if the plan's offsets lie in memories of these sizes. It is safe for any offsets,
  /// including a peer's.
  bool fits(uint64_t source_size, uint64_t destination_size) const;

  enum class Side : uint8_t { kSource, kDestination };
  /// Cuts the plan wherever `side` crosses a multiple of `unit`. Each part is keyed by the index of
  /// the unit that it lies in, and keeps its offsets.
  std::map<uint64_t, Plan> split(Side side, uint64_t unit) const;

  /// Walks a plan's pieces in order. The plan must outlive it.
  class Cursor {
   public:
    Cursor() = default;
    explicit Cursor(const Plan& plan) : next_(plan.runs_.begin()), end_(plan.runs_.end()) {}

    bool done() const { return next_ == end_; }

    /// Returns the whole of the current run.
    const Run& run() const { return *next_; }

    /// Returns what is left of the current piece.
    Piece piece() const {
      return {next_->source + index_ * next_->source_stride + used_,
              next_->destination + index_ * next_->destination_stride + used_, next_->size - used_};
    }

    /// Moves past `size` bytes, which must be at most `piece().size`.
    void advance(uint64_t size) {
      used_ += size;
      if (used_ < next_->size) return;
      used_ = 0;
      if (++index_ < next_->count) return;
      index_ = 0;
      ++next_;
    }

    /// Moves past as much of the current run as fits in `limit` bytes and is itself a run, and
    /// returns that run.
    Run take(uint64_t limit);

    /// Returns the largest limit for `take` that keeps `side` below the offset `end`. The current
    /// piece must start below it.
    uint64_t bytes_before(Side side, uint64_t end) const;

   private:
    std::vector<Run>::const_iterator next_;
    std::vector<Run>::const_iterator end_;
    uint64_t index_ = 0;
    uint64_t used_ = 0;
  };

 private:
  std::vector<Run> runs_;
  uint64_t nbytes_ = 0;
};

/// Copies host memory from `cursor` on, until it is done or `limit` bytes have moved.
void copy_pieces(Plan::Cursor& cursor, const Memory& source, const Memory& destination,
                 uint64_t limit = UINT64_MAX);

/// True if two views have a byte in common. The answer is exact, except that a view which may
/// overlap itself is taken to fill its region.
bool share_bytes(const View& first, const View& second);

}  // namespace towline
