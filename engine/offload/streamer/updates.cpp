#include <towline/engine/model/recorded_source.hpp>
#include <towline/engine/offload/streamer/streamer_state.hpp>
#include <towline/engine/offload/training/backward.hpp>
#include <towline/engine/pool/weights.hpp>

namespace towline {

void StreamerState::update(const std::shared_ptr<const Source>& source) {
  check_process();
  {
    const NonReentrantLock exclusive(*this);
    check_attached();
    if (!source) throw InvalidArgumentError("there is no source to update from");
    weights_->check_new_source(*source);
  }
  update(
      [this, source] { return Streamer::Update{source, [this] { weights_->reload_resident(); }}; });
}

void StreamerState::update(std::function<Streamer::Update()> prepare) {
  check_process();
  {
    const NonReentrantLock exclusive(*this);
    check_attached();
    next_ = std::move(prepare);
    defer_update();
    // A program that calls the blocks one by one may be in the middle of a pass, so the update is
    // made at once only on the thread that runs the blocks.
    if (runner_ != std::this_thread::get_id() || is_in_use()) return;
  }
  guard_->make_deferred_if_idle();
}

std::shared_ptr<const Source> StreamerState::source() const {
  const std::scoped_lock lock(mutex_);
  return weights_ ? weights_->source() : nullptr;
}

std::optional<uint64_t> StreamerState::version() const {
  std::shared_ptr<const Source> stored = source();
  if (const auto recorded = std::dynamic_pointer_cast<const RecordedSource>(stored)) {
    stored = recorded->base();
  }
  const auto* weights = dynamic_cast<const Weights*>(stored.get());
  return weights != nullptr ? std::optional(weights->info().version) : std::nullopt;
}

bool StreamerState::has_update_waiting() const {
  const std::scoped_lock lock(mutex_);
  return next_ != nullptr;
}

void StreamerState::check_no_update_since(uint64_t updates) const {
  if (updates == updates_) return;
  throw InvalidArgumentError("the weights were updated between a forward pass and its backward");
}

void StreamerState::defer_update() {
  guard_->defer(this, [weak = weak_from_this()] {
    if (const std::shared_ptr<StreamerState> state = weak.lock()) state->make_update();
  });
}

void StreamerState::make_update() {
  check_process();
  const NonReentrantLock exclusive(*this);
  if (!ring_ || !next_) return;
  if (current_backward()) return defer_update();  // This request is only a recomputation.
  try {
    finish_previous_block().check();
    const Streamer::Update next = prepare_update();
    begin_update(next);
    ring_->change_store(weights_->store());
    next.load_rest();
    weights_->add_cache();
    ring_->change_store(weights_->store());
  } catch (...) {
    if (next_) defer_update();
    throw;
  }
  next_ = nullptr;
  note_whole();
  ring_->prefetch();
}

Status StreamerState::make_last_update() {
  if (!next_) return {};
  const char* consequence = "the last update was not made";
  const Status updated = attempt([&] {
    const Streamer::Update next = prepare_update();
    consequence = "the resident tensors mix two versions";
    begin_update(next);
    next.load_rest();
    note_whole();
  });
  next_ = nullptr;
  return updated.within(consequence);
}

Streamer::Update StreamerState::prepare_update() try {
  Streamer::Update next = next_();
  weights_->check_blocks_in(*next.blocks);
  return next;
} catch (...) {
  if (guard_->ledger()->verdict().ok()) next_ = nullptr;
  throw;
}

void StreamerState::begin_update(const Streamer::Update& next) {
  guard_->ledger()->set_fault(
      "an update failed part-way, so the weights mix two versions (load all of them again)");
  ++updates_;
  weights_->change_source(next.blocks);
}

void StreamerState::note_whole() const {
  const uint64_t number = version().value_or(0);
  guard_->ledger()->reset(number);
}

}  // namespace towline
