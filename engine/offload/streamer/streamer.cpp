#include <towline/common/file.hpp>
#include <towline/common/log.hpp>
#include <towline/engine/model/guard_of.hpp>
#include <towline/engine/offload/streamer/state.hpp>

namespace towline {

Streamer::State::State(const ModelState& model, const OffloadOptions& options)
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
  if (weights_->home() != nullptr) home_edits_.emplace(*weights_, *ring_, *guard_);
  ring_->prefetch();
  if (options.deferred) meanwhile_ = [this, queue = options.deferred] { return work(*queue); };
}

NamedTensors Streamer::State::copy_values(size_t block, const NamedTensors& tensors) {
  const Turn turn(*this);
  check_block(block);
  check_whole();
  NamedTensors copies;
  naming(block, [&] { copies = weights_->copy_values(block, tensors); });
  return copies;
}

void Streamer::State::keep_resident(size_t block, const at::Tensor& tensor) {
  const Turn turn(*this);
  check_block(block);
  check_whole();
  naming(block, [&] { weights_->keep_resident(block, tensor); });
}

Streamer::Stats Streamer::State::stats() const {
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

std::string Streamer::State::trace() const {
  const std::scoped_lock lock(mutex_);
  return (ring_ ? ring_->timeline() : last_timeline_).to_trace(names_);
}

Status Streamer::State::detach(bool restore) {
  std::optional<ModelGuard::Change> last_update;
  if (has_update_waiting()) last_update.emplace(*guard_).shut();
  const Turn turn(*this);
  if (!weights_) return {};
  Status outcome = stop();
  if (Status updated = make_last_update(); !updated.ok()) outcome = std::move(updated);
  const Status returned = weights_->give_back(restore);
  weights_ = nullptr;
  return outcome.ok() ? returned : outcome;
}

Status Streamer::State::drop() {
  const Turn turn(*this);
  if (!weights_) return {};
  Status outcome = stop();
  weights_->abandon();
  weights_ = nullptr;
  return outcome;
}

void Streamer::State::check_process() const {
  if (is_inherited()) throw InvalidArgumentError("a forked child cannot use its parent's streamer");
}

void Streamer::State::check_whole() const {
  if (weights_->source()) guard_->check_whole();
}

void Streamer::State::check_attached() const {
  if (!ring_) throw InvalidArgumentError("the streamer has been detached");
}

void Streamer::State::check_block(size_t block) const {
  check_attached();
  if (block >= names_.size()) {
    throw InvalidArgumentError("there is no block ", block, " among ", names_.size());
  }
}

Status Streamer::State::stop() {
  if (!ring_) return {};
  Status outcome = take_over();
  for (size_t block = 0; block < names_.size() && outcome.ok(); ++block) {
    Residency* residency = weights_->residency(block);
    if (residency == nullptr) continue;
    outcome = attempt([&] {
      if (const auto edited = residency->take_late_edit()) keep_edit(block, *edited).check();
    });
  }
  guard_->defer(this, nullptr);
  last_stats_ = stats();
  last_timeline_ = ring_->timeline();
  home_edits_.reset();
  ring_ = nullptr;
  meanwhile_ = nullptr;
  return outcome;
}

Streamer::Streamer(const ModelState& model, const OffloadOptions& options)
    : state_(make_process_bound<State>(model, options)) {}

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
  return state_->copy_values(block, tensors);
}
void Streamer::keep_resident(size_t block, const at::Tensor& tensor) {
  state_->keep_resident(block, tensor);
}
Streamer::Stats Streamer::stats() const { return state_->stats(); }
Status Streamer::detach(bool restore) { return state_->detach(restore); }

void Streamer::save_trace(const std::filesystem::path& path) const {
  OutputFile file(path);
  file.write(state_->trace());
  file.commit();
}

}  // namespace towline
