#include <algorithm>
#include <numeric>
#include <queue>

#include <towline/storage/layout/overlap.hpp>
#include <towline/storage/layout/plan.hpp>

namespace towline {
namespace {

/// Disjoint sets of the numbers below a count.
class DisjointSets {
 public:
  explicit DisjointSets(size_t count) : parents_(count) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }

  size_t root_of(size_t member) {
    while (parents_[member] != member) member = parents_[member] = parents_[parents_[member]];
    return member;
  }

  /// Joins two members' sets. Returns false if they were in one set already.
  bool link(size_t first, size_t second) {
    const size_t root = root_of(second);
    const size_t other = root_of(first);
    parents_[root] = other;
    return root != other;
  }

 private:
  std::vector<size_t> parents_;
};

/// A view's position in a list, and the range of columns that it lies in.
struct ViewColumns {
  Region columns;
  size_t position;
};

/// Treats memory as a matrix whose rows are as long as the views' outermost strides allow, and
/// returns each view's columns. Views in different columns share nothing, however many rows they
/// have. If the views do not fit such a matrix, all get the same columns.
std::vector<ViewColumns> find_columns(const std::vector<const View*>& views) {
  uint64_t pitch = 0;
  uint64_t origin = UINT64_MAX;
  bool fits = true;
  for (const View* view : views) {
    const std::vector<size_t> order = view->memory_order();
    if (!order.empty()) pitch = std::gcd(pitch, view->strides[order.back()] * view->dtype.size());
    origin = std::min(origin, view->offset);
    fits = fits && !view->may_overlap_itself();
  }
  pitch = std::max<uint64_t>(pitch, 1);
  std::vector<ViewColumns> by_columns;
  by_columns.reserve(views.size());
  for (const View* view : views) {
    Region columns{(view->offset - origin) % pitch, view->dtype.size()};
    for (size_t dim = 0; dim < view->shape.size(); ++dim) {
      columns.size += (view->shape[dim] - 1) * (view->strides[dim] * view->dtype.size() % pitch);
    }
    fits = fits && columns.end() <= pitch;
    by_columns.push_back({columns, by_columns.size()});
  }
  for (ViewColumns& each : by_columns) {
    if (!fits) each.columns = {0, 1};
  }
  std::ranges::sort(by_columns, {}, &ViewColumns::columns);
  return by_columns;
}

/// Walks the pieces of all of `members` in order of offset, and links the views whose pieces
/// overlap.
void link_by_pieces(const std::vector<const View*>& views, std::span<const ViewColumns> members,
                    DisjointSets& sets) {
  std::vector<Plan> plans(members.size());
  std::vector<Plan::Cursor> cursors;
  cursors.reserve(members.size());
  using Next = std::pair<uint64_t, size_t>;
  std::priority_queue<Next, std::vector<Next>, std::greater<>> queue;
  for (size_t member = 0; member < members.size(); ++member) {
    const View& view = *views[members[member].position];
    if (view.may_overlap_itself()) {
      plans[member].add({view.offset, view.offset, view.region().size});
    } else {
      plans[member].add(view, view);
    }
    cursors.emplace_back(plans[member]);
    queue.emplace(view.offset, member);
  }
  // The end of the piece that reaches furthest so far, and the view that it belongs to.
  uint64_t end = 0;
  size_t holder = 0;
  for (size_t apart = members.size(); apart > 1 && !queue.empty();) {
    const size_t member = queue.top().second;
    queue.pop();
    Plan::Cursor& cursor = cursors[member];
    const Piece piece = cursor.piece();
    if (piece.source < end && sets.link(holder, members[member].position)) --apart;
    if (piece.source + piece.size > end) {
      end = piece.source + piece.size;
      holder = members[member].position;
    }
    cursor.advance(piece.size);
    if (!cursor.done()) queue.emplace(cursor.piece().source, member);
  }
}

}  // namespace

std::vector<std::vector<size_t>> group_by_overlap(const std::vector<Layout::Entry>& entries,
                                                  std::span<const size_t> indices) {
  std::vector<const View*> views;
  views.reserve(indices.size());
  for (const size_t index : indices) views.push_back(&entries[index].view);
  DisjointSets sets(views.size());
  const std::vector<ViewColumns> by_columns = find_columns(views);
  for (auto first = by_columns.begin(); first != by_columns.end();) {
    uint64_t end = first->columns.end();
    auto last = first + 1;
    for (; last != by_columns.end() && last->columns.start < end; ++last) {
      end = std::max(end, last->columns.end());
    }
    if (last - first > 1) link_by_pieces(views, {first, last}, sets);
    first = last;
  }

  std::vector<std::vector<size_t>> groups(views.size());
  for (size_t position = 0; position < views.size(); ++position) {
    groups[sets.root_of(position)].push_back(indices[position]);
  }
  std::erase_if(groups, [](const std::vector<size_t>& group) { return group.empty(); });
  return groups;
}

}  // namespace towline
