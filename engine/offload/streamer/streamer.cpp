#include <towline/common/file.hpp>
#include <towline/common/log.hpp>
#include <towline/engine/model/guard_of.hpp>
#include <towline/engine/offload/streamer/streamer_state.hpp>

namespace towline {

StreamerState::StreamerState(const ModelState& model, const OffloadOptions& options)
    : names_(options.blocks), around_backward_(options.around_backward), guard_(guard_of(model)) {
  if (!options.source && !options.init) guard_->check_whole();
  const auto prepare = [&] {
    weights_ = std::make_unique<PlacedWeights>(model, options);
    ring_ =
        std::make_unique<SlotRing>(weights_->store(), weights_->plan().slots, weights_->device());
  };
  options.group ? options.group->run(prepare) : prepare();
  weights_->commit(options);
  keep_guard(model, guard_);
  guard_->watch(weights_->device());
  if (options.source || options.init || options.publish) note_whole();
  if (weights_->host_store() != nullptr) host_edits_.emplace(*weights_, *ring_, *guard_);
  ring_->prefetch();
  if (options.deferred)
    idle_work_ = [this, queue = options.deferred] { return run_deferred_work(*queue); };
}

void StreamerState::use_weights(size_t block, const std::function<void(PlacedWeights&)>& use) {
  const NonReentrantLock exclusive(*this);
  check_block(block);
  check_whole();
  name_block_in_errors(block, [&] { use(*weights_); });
}

Streamer::Stats StreamerState::stats() const {
  const std::scoped_lock lock(mutex_);
  if (!ring_) return last_stats_;
  const Timeline& timeline = ring_->timeline();
  return {timeline.total(),
          ring_->slots(),
          ring_->slot_bytes(),
          weights_->resident_bytes(),
          weights_->store()->host_bytes(),
          weights_->plan().streamed,
          timeline.by_block()};
}

std::string StreamerState::trace() const {
  const std::scoped_lock lock(mutex_);
  return (ring_ ? ring_->timeline() : last_timeline_).to_trace(names_);
}

Status StreamerState::detach(bool restore) {
  std::optional<ModelGuard::ChangeScope> last_update;
  if (has_update_waiting()) last_update.emplace(*guard_).shut();
  const NonReentrantLock exclusive(*this);
  if (!weights_) return {};
  Status outcome = stop();
  if (Status updated = make_last_update(); !updated.ok()) outcome = std::move(updated);
  const Status returned = weights_->return_to_model(restore);
  weights_ = nullptr;
  return outcome.ok() ? returned : outcome;
}

Status StreamerState::drop() {
  const NonReentrantLock exclusive(*this);
  if (!weights_) return {};
  Status outcome = stop();
  weights_->abandon();
  weights_ = nullptr;
  return outcome;
}

void StreamerState::check_process() const {
  if (is_inherited()) throw InvalidArgumentError("a forked child cannot use its parent's streamer");
}

void StreamerState::check_whole() const {
  if (weights_->source()) guard_->check_whole();
}

void StreamerState::check_attached() const {
  if (!ring_) throw InvalidArgumentError("the streamer has been detached");
}

void StreamerState::check_block(size_t block) const {
  check_attached();
  if (block >= names_.size()) {
    throw InvalidArgumentError("there is no block ", block, " among ", names_.size());
  }
}

Status StreamerState::stop() {
  if (!ring_) return {};
  Status outcome = finish_previous_block();
  for (size_t block = 0; block < names_.size() && outcome.ok(); ++block) {
    Residency* residency = weights_->residency(block);
    if (residency == nullptr) continue;
    outcome = attempt([&] {
      if (const auto* edited = residency->take_late_edit()) write_back_edit(block, *edited).check();
    });
  }
  guard_->defer(this, nullptr);
  last_stats_ = stats();
  last_timeline_ = ring_->timeline();
  host_edits_.reset();
  ring_ = nullptr;
  idle_work_ = nullptr;
  return outcome;
}

Streamer::Streamer(const ModelState& model, const OffloadOptions& options)
    : state_(make_process_bound<StreamerState>(model, options)) {}

Streamer::Streamer(Streamer&&) noexcept = default;

Streamer::~Streamer() {
  if (!state_ || state_->is_inherited()) return;
  const Status status = attempt([&] { state_->drop().check(); });
  if (!status.ok()) warn(status.within("on dropping a streamer").message());
}

const std::vector<std::string>& Streamer::blocks() const { return state_->names(); }
void Streamer::enter(size_t block) { state_->enter(block); }
void Streamer::leave(size_t block, at::TensorList outputs) { state_->leave(block, outputs); }
void Streamer::update(const std::shared_ptr<const Source>& source) { state_->update(source); }
void Streamer::update_with(std::function<Update()> prepare) { state_->update(std::move(prepare)); }
void Streamer::begin_pass() { state_->guard().enter(ModelGuard::kModel); }
void Streamer::end_pass() { state_->guard().leave_latest(); }
std::optional<uint64_t> Streamer::version() const { return state_->version(); }
std::shared_ptr<const Source> Streamer::source() const { return state_->source(); }
NamedTensors Streamer::copy_values(size_t block, const NamedTensors& tensors) {
  NamedTensors copies;
  state_->use_weights(
      block, [&](PlacedWeights& weights) { copies = weights.copy_values(block, tensors); });
  return copies;
}
void Streamer::keep_resident(size_t block, const at::Tensor& tensor) {
  state_->use_weights(block, [&](PlacedWeights& weights) { weights.keep_resident(block, tensor); });
}
Streamer::Stats Streamer::stats() const { return state_->stats(); }
Status Streamer::detach(bool restore) { return state_->detach(restore); }

void Streamer::save_trace(const std::filesystem::path& path) const {
  OutputFile file(path);
  file.write(state_->trace());
  file.commit();
}

}  // namespace towline
