#include <algorithm>
#include <utility>

#include <towline/engine/pool/node/node_window.hpp>
#include <towline/storage/layout/copy.hpp>

namespace towline::pooling {

NodeWindow::NodeWindow(NodeContext& node, Quota& budget, Decoder& in)
    : node_(node), order_(in.get<WindowOrder>()) {
  const std::optional<Holding> holding = node.shares.find(order_.content);
  if (!holding || !holding->copies.contains(order_.arc))
    throw NotFoundError("it holds no such share");
  const Record& record = *holding->record;
  copy_ = holding->copies.at(order_.arc);
  extent_size_ = record.extent_size;
  while (!in.empty()) slots_.push_back(in.get<uint32_t>());
  if (slots_.empty() || slots_.size() > slots_per_window(record) ||
      slots_.back() >= order_.arc.count ||
      std::ranges::adjacent_find(slots_, std::greater_equal{}) != slots_.end()) {
    throw FormatError("a window cannot have these slots");
  }
  const uint64_t last =
      std::min(extent_size_, share_size(record, order_.arc) - slots_.back() * extent_size_);
  const uint64_t size = (slots_.size() - 1) * extent_size_ + last;
  buffer_.charge = budget.try_take(std::min(size, kWindowBytes));
  if (!buffer_.charge) throw ResourceError("the node has no room for another window");
  buffer_.memory = Memory(Allocation::create(size));
}

void NodeWindow::open_to_read() {
  const HeldCopy copy = std::exchange(copy_, {});
  if (!copy.sealed || (!copy.memory && !copy.file)) throw NotFoundError("it holds no such share");
  if (copy.memory) {
    Plan plan;
    for (size_t index = 0; index < slots_.size(); ++index) {
      const uint64_t start = index * extent_size_;
      plan.add({slots_[index] * extent_size_, start,
                std::min(extent_size_, buffer_.memory.size() - start)});
    }
    copy_now(plan, *copy.memory, buffer_.memory);
  } else {
    copy.file->read(slots_, buffer_.bytes().data());
    node_.served_from_disk += buffer_.memory.size();
  }
  buffer_.grant = node_.agent.expose(window_grant(id()), TensorSet::of_bytes(buffer_.memory));
}

void NodeWindow::open_to_write() {
  if (copy_.sealed || copy_.memory || !copy_.file)
    throw NotFoundError("it has no such draft on disk");
  buffer_.grant = node_.agent.expose(window_grant(id()), TensorSet::of_bytes(buffer_.memory), true);
}

void NodeWindow::store(Decoder runs) {
  if (!copy_.file) throw FormatError("this window is not for writing");
  buffer_.grant.reset();
  Plan plan;
  while (!runs.empty()) {
    auto run = runs.get<Run>();
    run.source = run.destination;
    run.source_stride = run.destination_stride;
    plan.add(run);
  }
  if (!plan.fits(buffer_.memory.size(), buffer_.memory.size()))
    throw FormatError("the runs leave the window");
  copy_.file->patch(slots_, buffer_.memory, plan);
}

}  // namespace towline::pooling
