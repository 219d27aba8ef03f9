#include <utility>

#include <towline/common/random.hpp>
#include <towline/engine/pool/node/shelf.hpp>

namespace towline::pooling {
namespace {

// Below this, mapping costs a reader more than copying.
constexpr uint64_t kLeastShared = kMiB;

/// The same bytes under an owner of their own. The writable registration dies with that owner, so a
/// sealed share is neither writable through an old key nor pinned twice.
Memory under_new_owner(const Memory& memory) {
  std::vector<Span> spans;
  for (const Span& span : memory.spans()) {
    spans.push_back(
        {span.data, span.size, std::make_shared<Allocation>(span.data, span.size, span.owner)});
  }
  return Memory(std::move(spans));
}

bool is_mappable(const Memory& memory) {
  const std::span spans = memory.spans();
  return spans.size() == 1 && spans[0].owner->file() && spans[0].size == spans[0].owner->size();
}

}  // namespace

uint64_t Shelf::free() const { return capacity_ - used_; }

std::shared_ptr<void> Shelf::charge(const std::string& name, uint64_t size) {
  uint64_t used = used_;
  do {
    if (size > capacity_ - used) {
      throw ResourceError("the pool is full: ", quote(name), " needs ", format_bytes(size),
                          " of this node, and ", format_bytes(capacity_ - used), " of ",
                          format_bytes(capacity_),
                          " are free (remove old versions, or add a node)");
    }
  } while (!used_.compare_exchange_weak(used, used + size));
  return {nullptr, [this, size](void* /*nothing*/) { used_ -= size; }};
}

std::unique_ptr<Shelf::Stock> Shelf::make_room(const Record& record, uint64_t size) {
  auto stock = std::make_unique<Stock>();
  stock->room = charge(record.info.name, size);
  return stock;
}

void Shelf::add_share(const Record& record, std::string layout, std::unique_ptr<Stock> share) {
  const std::scoped_lock lock(mutex_);
  holdings_.try_emplace(record.content,
                        Holding{record, std::move(layout), std::move(share), nullptr});
}

void Shelf::reserve(const Record& record, std::string layout, uint64_t size) {
  auto share = make_room(record, size);
  share->memory =
      Memory(Allocation::create(size, size < kLeastShared ? Sharing::kPrivate : Sharing::kShared));
  share->grant =
      agent_.expose(record.grant(), TensorSet::of_bytes(under_new_owner(share->memory)), true);
  add_share(record, std::move(layout), std::move(share));
}

void Shelf::seal(ContentId content) {
  // Off the shelf meanwhile, since revoking may wait.
  std::unique_lock lock(mutex_);
  auto taken = holdings_.extract(content);
  lock.unlock();
  if (!taken || !taken.mapped().share) {
    throw ConnectionError(
        "the node has freed the draft, since the pool's directory lost touch with ",
        "its publisher (publish it again)");
  }
  Stock& share = *taken.mapped().share;
  share.grant.reset();
  share.grant = agent_.expose(taken.mapped().record.grant(), TensorSet::of_bytes(share.memory));
  lock.lock();
  holdings_.insert(std::move(taken));
}

void Shelf::adopt(const Record& record, std::string layout, Memory memory) {
  auto share = make_room(record, record.info.nbytes);
  share->memory = std::move(memory);
  share->grant = agent_.expose(record.grant(), TensorSet::of_bytes(share->memory));
  add_share(record, std::move(layout), std::move(share));
}

std::string Shelf::layout(ContentId content) const {
  const std::scoped_lock lock(mutex_);
  const auto found = holdings_.find(content);
  if (found == holdings_.end() || !found->second.share)
    throw NotFoundError("it holds no such version");
  return found->second.layout;
}

std::optional<Shelf::Whole> Shelf::find_whole(const Record& record) const {
  const std::scoped_lock lock(mutex_);
  const auto found = holdings_.find(record.content);
  if (found == holdings_.end()) return std::nullopt;
  const auto& [held, layout, share, whole] = found->second;
  if (share && share->memory.size() >= held.info.nbytes && is_mappable(share->memory)) {
    return Whole{held.grant(), Transfer::all({}).read_only()};
  }
  if (!whole || !whole->grant || !whole->filling) return std::nullopt;
  if (whole->filling->failed()) return std::nullopt;
  return Whole{whole->grant->name(), whole->filling->read_only()};
}

Shelf::Whole Shelf::gather(const Record& record, Fetcher& fetcher) {
  const std::scoped_lock one_at_a_time(gathering_);
  if (std::optional<Whole> found = find_whole(record)) return std::move(*found);
  const auto swap_in = [&](std::unique_ptr<Stock> whole) {
    const std::scoped_lock lock(mutex_);
    Holding& holding =
        holdings_.try_emplace(record.content, Holding{record, {}, nullptr, nullptr}).first->second;
    return std::exchange(holding.whole, std::move(whole));
  };
  swap_in(nullptr);  // One that could not be filled.
  auto whole = make_room(record, record.info.nbytes);
  whole->memory = Memory(Allocation::create(record.info.nbytes, Sharing::kShared));
  Plan everything;
  everything.add({0, 0, record.info.nbytes});
  const Transfer& filling = whole->filling.emplace(
      fetcher.fetch(std::make_shared<Spread>(record), everything, whole->memory));
  Whole begun{text(record.grant(), '/', hex(random_value<uint64_t>())), filling.read_only()};
  whole->grant = agent_.expose(begun.grant, TensorSet::of_bytes(whole->memory));
  swap_in(std::move(whole));
  return begun;
}

std::vector<Record> Shelf::records() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Record> records;
  records.reserve(holdings_.size());
  for (const auto& [content, holding] : holdings_) records.push_back(holding.record);
  return records;
}

std::map<std::string, uint64_t> Shelf::bytes_by_name() const {
  const std::scoped_lock lock(mutex_);
  std::map<std::string, uint64_t> bytes;
  for (const auto& [content, holding] : holdings_) {
    for (const Stock* stock : {holding.share.get(), holding.whole.get()}) {
      if (stock != nullptr) bytes[holding.record.info.name] += stock->memory.size();
    }
  }
  return bytes;
}

void Shelf::set_number(ContentId content, uint64_t number) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = holdings_.find(content); found != holdings_.end()) {
    found->second.record.info.version = number;
  }
}

void Shelf::drop(ContentId content) {
  std::unique_lock lock(mutex_);
  const auto dropped = holdings_.extract(content);
  lock.unlock();
}

}  // namespace towline::pooling
