#include <towline/common/background.hpp>
#include <towline/transport/target/fetched_writes.hpp>

namespace towline {

Memory FetchedWrites::map(std::string_view buffers, Device& device) {
  std::unique_lock lock(mutex_);
  if (is_closed_) throw CancelledError("the session has ended");
  auto found = by_description_.find(buffers);
  if (found == by_description_.end()) {
    const auto made = std::make_shared<SharedBuffers>(buffers, 0);
    // Unmapping can wait for the whole device.
    found = by_description_.emplace(buffers, MappedSource{{slow_to_free(made), made.get()}}).first;
    if (by_description_.size() == 1)
      control_.post([self = shared_from_this()] { self->drop_idle(); });
  }
  found->second.is_recent = true;
  const std::shared_ptr<SharedBuffers> shared = found->second.buffers;
  lock.unlock();
  Memory mapped;
  if (const Status opened = attempt([&] { mapped = shared->map(device); }); !opened.ok()) {
    unmap(buffers);  // The next write tries again.
    opened.check();
  }
  // A copy holds the result, and must not be the one to unmap it on the device thread.
  std::vector<Span> spans(mapped.spans().begin(), mapped.spans().end());
  for (Span& span : spans) span.owner = {shared, span.owner.get()};
  return Memory(std::move(spans));
}

void FetchedWrites::unmap(std::string_view handle) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(by_description_,
                [&](const auto& each) { return each.first.find(handle) != std::string::npos; });
}

void FetchedWrites::drop_idle() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(by_description_, [](const auto& each) { return !each.second.is_recent; });
  for (auto& [description, source] : by_description_)
    source.is_recent = source.buffers.use_count() > 1;
  if (by_description_.empty()) return;
  const Status armed = attempt([&] {
    timer_.start(std::chrono::seconds(1), [self = shared_from_this()] { self->drop_idle(); });
  });
  if (!armed.ok()) by_description_.clear();
}

void FetchedWrites::close() {
  timer_.cancel();
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
  by_description_.clear();
}

}  // namespace towline
