#include <algorithm>
#include <cstring>

#include <towline/common/error.hpp>
#include <towline/storage/layout/plan.hpp>
#include <towline/storage/layout/strided_copy.hpp>

namespace towline {

void Plan::add(const Run& run, Region padding) {
  if (run.size == 0 || run.count == 0) return;
  nbytes_ += run.size * run.count;
  if (!runs_.empty() && runs_.back().count == 1 && run.count == 1) {
    Run& last = runs_.back();
    const uint64_t end = last.destination + last.size;
    const uint64_t gap = end == padding.start ? padding.size : 0;
    if (run.destination == end + gap && run.source == last.source + last.size + gap) {
      last.size += gap + run.size;
      nbytes_ += gap;
      return;
    }
  }
  if (runs_.size() == runs_.capacity()) reserve(1);
  runs_.push_back(run);
}

void Plan::add(const View& source, const View& destination, Region padding) {
  if (destination.numel() == 0) return;
  if (source.is_contiguous() && destination.is_contiguous()) {
    add({source.offset, destination.offset, destination.region().size}, padding);
  } else {
    StridedCopy::between(source, destination).add_to(*this, padding);
  }
}

void Plan::add_rows(const Plan& row, uint64_t count, RowSteps source, RowSteps destination) {
  reserve(count, row.runs_.size());
  const bool one_piece = row.runs_.size() == 1 && row.runs_[0].count == 1;
  for (uint64_t index = 0; index < (one_piece ? std::min<uint64_t>(count, 1) : count); ++index) {
    for (Run run : row.runs_) {
      run.source += source.at(index);
      run.destination += destination.at(index);
      add(run);
    }
  }
  if (!one_piece || count <= 1) return;

  // Each remaining row is a single piece, such as a KV page, and there can be millions. This loop
  // does what `add` would, in half the steps.
  const Run page = row.runs_[0];
  const size_t before = runs_.size();
  runs_.resize(before + count - 1, page);
  Run* last = &runs_[before - 1];
  for (uint64_t index = 1; index < count; ++index) {
    const uint64_t from = page.source + source.at(index);
    const uint64_t to = page.destination + destination.at(index);
    if (from == last->source + last->size && to == last->destination + last->size) {
      last->size += page.size;
    } else {
      ++last;
      last->source = from;
      last->destination = to;
    }
  }
  runs_.resize(last - runs_.data() + 1);
  nbytes_ += (count - 1) * page.size;
}

void Plan::reserve(uint64_t count, uint64_t each) {
  if (each != 0 && count > (kMaxRuns - runs_.size()) / each) {
    throw ResourceError("the copy has more than ", kMaxRuns,
                        " scattered pieces (split it, or make the tensors contiguous)");
  }
  const size_t needed = runs_.size() + count * each;
  if (needed <= runs_.capacity()) return;
  runs_.reserve(std::clamp<size_t>(2 * runs_.capacity(), needed, kMaxRuns));
}

bool Plan::fits(uint64_t source_size, uint64_t destination_size) const {
  return std::ranges::all_of(runs_, [&](const Run& run) {
    const auto within = [&](uint64_t size, uint64_t start, uint64_t stride) {
      return start <= size && run.size <= size - start &&
             (run.count == 1 || stride <= (size - start - run.size) / (run.count - 1));
    };
    return within(source_size, run.source, run.source_stride) &&
           within(destination_size, run.destination, run.destination_stride);
  });
}

std::map<uint64_t, Plan> Plan::split(Side side, uint64_t unit) const {
  std::map<uint64_t, Plan> parts;
  auto last = parts.end();
  const bool by_source = side == Side::kSource;
  // Cutting a transpose run by run could leave a run for every few elements.
  const auto [transposes, rest] = find_strided_copies(*this, &StridedCopy::transposes);
  for (Cursor cursor(transposes.empty() ? *this : rest); !cursor.done();) {
    const Piece piece = cursor.piece();
    const uint64_t start = by_source ? piece.source : piece.destination;
    if (last == parts.end() || last->first != start / unit) {
      last = parts.try_emplace(parts.end(), start / unit);
    }
    last->second.add(cursor.take(cursor.bytes_before(side, start - start % unit + unit)));
  }
  for (const StridedCopy& copy : transposes) {
    copy.split(side, unit, [&](const StridedCopy& part) {
      part.add_to(parts[part.region(side).start / unit]);
    });
  }
  return parts;
}

uint64_t Plan::Cursor::bytes_before(Side side, uint64_t end) const {
  const Piece first = piece();
  const bool by_source = side == Side::kSource;
  const uint64_t room = end - (by_source ? first.source : first.destination);
  const uint64_t size = std::min(room, first.size);
  if (size < next_->size || next_->count == 1) return size;
  const uint64_t stride = by_source ? next_->source_stride : next_->destination_stride;
  return size * (stride == 0 ? next_->count : std::min(next_->count, (room - size) / stride + 1));
}

Run Plan::Cursor::take(uint64_t limit) {
  const Piece first = piece();
  Run run{first.source, first.destination, std::min(first.size, limit)};
  if (run.size == next_->size) {
    run.count = std::min(next_->count - index_, limit / run.size);
    run.source_stride = next_->source_stride;
    run.destination_stride = next_->destination_stride;
    index_ += run.count - 1;
  }
  advance(run.size);
  return run;
}

void copy_pieces(Plan::Cursor& cursor, const Memory& source, const Memory& destination,
                 uint64_t limit) {
  Memory::Locator reader(source);
  Memory::Locator writer(destination);
  while (!cursor.done() && limit > 0) {
    const Piece piece = cursor.piece();
    const std::span from = reader.at(piece.source);
    const std::span to = writer.at(piece.destination);
    const uint64_t size = std::min({piece.size, from.size(), to.size(), limit});
    std::memmove(to.data(), from.data(), size);
    cursor.advance(size);
    limit -= size;
  }
}

bool share_bytes(const View& first, const View& second) {
  if (first.numel() == 0 || second.numel() == 0) return false;
  if (!first.region().overlaps(second.region())) return false;
  if (first.may_overlap_itself() || second.may_overlap_itself()) return true;
  Plan first_plan;
  Plan second_plan;
  first_plan.add(first, first);
  second_plan.add(second, second);
  Plan::Cursor left(first_plan);
  Plan::Cursor right(second_plan);
  while (!left.done() && !right.done()) {
    const Region a{left.piece().source, left.piece().size};
    const Region b{right.piece().source, right.piece().size};
    if (a.overlaps(b)) return true;
    if (a.start < b.start) {
      left.advance(a.size);
    } else {
      right.advance(b.size);
    }
  }
  return false;
}

}  // namespace towline
