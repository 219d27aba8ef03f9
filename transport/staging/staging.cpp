#include <utility>

#include <towline/common/codec.hpp>
#include <towline/common/log.hpp>
#include <towline/storage/memory/pinned_ring.hpp>
#include <towline/transport/control/connection.hpp>
#include <towline/transport/control/lease.hpp>
#include <towline/transport/staging/pipeline.hpp>
#include <towline/transport/staging/shared_buffers.hpp>

namespace towline {

void Staging::choose_passage(Batch& batch, const Lease& lease, bool nic_is_up) {
  Runtime& runtime = connection_.runtime();
  Route& route = connection_.route();
  const std::string& policy = runtime.options().gpu_path;
  Passage& passage = batch.passage.emplace();

  std::string unmapped;
  Device* reader = batch.reads() && policy != "staged" ? batch.local.sole_device() : nullptr;
  if (reader != nullptr && lease.on_device && lease.on_device->buffers) {
    const Status mapped = attempt([&] { lease.on_device->buffers->map(*reader); });
    if (mapped.ok()) {
      passage.mapped_on = reader;
      note("CUDA IPC", false);
      return;
    }
    unmapped = text("; no CUDA IPC: ", mapped.message());
  }

  const std::string barred = policy == "staged" ? "gpu_path is staged"
                             : nic_is_up        ? ""
                                                : "the NICs are down";
  std::string here = "host memory";
  if (batch.local.on_device()) {
    const Status direct = attempt([&] {
      if (!barred.empty()) throw ResourceError(barred);
      here = text("GPUDirect (", runtime.reach(route.chosen_backend(), batch.local), ")");
      route.link().prepare(batch);
    });
    passage.staged_here = !direct.ok();
    if (!direct.ok()) here = text("a pinned ring (", direct.message(), ")");
  } else {
    route.link().prepare(batch);
  }
  std::string there = "host memory";
  if (lease.on_device) {
    const std::string& obstacle = barred.empty() ? lease.on_device->obstacle : barred;
    passage.staged_there = !obstacle.empty();
    there = obstacle.empty() ? "GPUDirect" : text("a pinned ring (", obstacle, ")");
  }
  passage.needs_nic = (batch.local.on_device() && !passage.staged_here) ||
                      (lease.on_device && !passage.staged_there);

  const std::string choice = text(here, " here, ", there, " there", unmapped);
  if (passage.is_staged() && policy == "direct") {
    throw ResourceError("gpu_path is direct, but it would take ", choice);
  }
  if (passage.staged_here) ring_here(batch.direction, *batch.local.devices().front());
  note(choice, passage.is_staged() && policy == "auto" && route.chosen_backend() == "verbs");
}

void Staging::note(std::string choice, bool disappointing) {
  std::unique_lock lock(mutex_);
  last_choice_ = choice;
  if (!disappointing || std::exchange(has_warned_, true)) return;
  lock.unlock();
  warn(text("GPU transfers with ", connection_.address(), " take ", choice));
}

std::string Staging::describe() const {
  const std::scoped_lock lock(mutex_);
  return last_choice_.empty() ? "" : text("; GPU transfers take ", last_choice_);
}

std::shared_ptr<const Batch> Staging::ring_here(Direction direction, Device& device) {
  const auto index = static_cast<size_t>(direction);
  std::unique_lock lock(mutex_);
  if (ring_here_.at(index)) return ring_here_.at(index);
  lock.unlock();
  const std::scoped_lock making(making_ring_);
  lock.lock();
  const auto known = ring_here_;
  lock.unlock();
  if (known.at(index)) return known.at(index);
  const auto& other = known.at(1 - index);
  const auto made = std::make_shared<Batch>(direction, GrantId{},
                                            other ? other->local : borrow_ring(device), Plan());
  connection_.route().link().prepare(*made);
  lock.lock();
  if (!closed_) ring_here_.at(index) = made;
  return made;
}

std::shared_ptr<const Lease> Staging::ring_there() const {
  const std::scoped_lock lock(mutex_);
  return ring_there_;
}

void Staging::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto here = std::exchange(ring_here_, {});
  const auto there = std::exchange(ring_there_, nullptr);
  lock.unlock();
}

void Staging::enlist(std::shared_ptr<Pipeline> pipeline) {
  waiting_.at(pipeline->is_urgent() ? 0 : 1).push_back(std::move(pipeline));
  feed();
}

void Staging::give_back(Region slot) {
  slots_.give_back(slot);
  feed();
}

void Staging::feed() {
  for (auto& queue : waiting_) {
    while (!queue.empty()) {
      const std::shared_ptr<Pipeline> first = queue.front();
      const uint64_t wanted = first->wanted_slot();
      if (wanted == 0) {
        queue.pop_front();
        continue;
      }
      if (first->needs_ring_there() && !ring_there()) {
        ask_for_ring(first);
        break;
      }
      const std::optional<Region> slot = slots_.take(wanted, first->is_urgent());
      if (!slot) break;
      first->fill(*slot);
    }
  }
}

void Staging::ask_for_ring(const std::shared_ptr<Pipeline>& asker) {
  if (std::exchange(asking_for_ring_, true)) return;
  const std::string body =
      Encoder().put_string(connection_.route().chosen_backend()).put(asker->grant()).take();
  connection_.request(MessageKind::kRing, body,
                      [this, asker](Status status, const std::string& reply) {
                        if (status.ok())
                          status = attempt([&] { keep_ring(parse_lease(connection_, reply)); });
                        asker->post([this, asker, status] {
                          asking_for_ring_ = false;
                          if (!status.ok())
                            asker->fail(status.within("the peer cannot stage its GPU's memory"));
                          feed();
                        });
                      });
}

void Staging::keep_ring(std::shared_ptr<const Lease> ring) {
  if (ring->on_device || ring->layout.nbytes() < kRingBytes) throw FormatError("it is no ring");
  const std::scoped_lock lock(mutex_);
  if (closed_) throw CancelledError("the connection was closed");
  ring_there_.swap(ring);
}

}  // namespace towline
