#include <algorithm>
#include <mutex>
#include <thread>
#include <unordered_set>
#include <utility>

#include <towline/common/log.hpp>
#include <towline/engine/offload/blocks.hpp>
#include <towline/engine/offload/streamer.hpp>
#include <towline/storage/tensor/arena.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/residency.hpp>

namespace towline {
namespace {

/// Positions in `ModelState::all()`.
using Selection = std::vector<size_t>;

struct Partition {
  std::vector<Selection> blocks;
  Selection resident;
};

/// A parameter is streamed with a block when everything that it overlaps is in that block too.
Partition partition(const ModelState& model, const std::vector<std::string>& blocks) {
  if (blocks.empty()) {
    throw InvalidArgumentError("the model has no repeated blocks (name them with `blocks`)");
  }
  const BlockIndex index(blocks);
  std::vector<std::optional<size_t>> homes;
  std::vector<bool> has_parameters(blocks.size());
  for (const auto& [name, tensor] : model.parameters) {
    const auto home = homes.emplace_back(index.block_of(name));
    if (home) has_parameters[*home] = true;
  }
  for (size_t block = 0; block < blocks.size(); ++block) {
    if (!has_parameters[block]) {
      throw InvalidArgumentError("the model has no parameters in ", quote(blocks[block]));
    }
  }
  homes.resize(homes.size() + model.buffers.size());

  const Layout layout = describe(model.all());
  std::vector<std::optional<size_t>> streamed(homes.size());
  for (const Layout::Extent& extent : layout.extents()) {
    const auto home = homes[extent.entries.front()];
    if (std::ranges::all_of(extent.entries, [&](size_t i) { return homes[i] == home; })) {
      for (const size_t i : extent.entries) streamed[i] = home;
    }
  }
  Partition result{std::vector<Selection>(blocks.size()), {}};
  for (size_t i = 0; i < streamed.size(); ++i) {
    const auto home = streamed[i];
    (home ? result.blocks[*home] : result.resident).push_back(i);
  }
  if (result.resident.size() == streamed.size()) {
    throw InvalidArgumentError("there is nothing to stream: the blocks share all their parameters");
  }
  return result;
}

NamedTensors select(const NamedTensors& tensors, const Selection& selection) {
  NamedTensors selected;
  for (const size_t index : selection) selected.push_back(tensors[index]);
  return selected;
}

/// Where the parameters' values are, if they have any.
Device* home_of(const ModelState& model, Device* otherwise) {
  for (const auto& [name, tensor] : model.parameters) {
    if (!tensor.is_meta()) return to_device(tensor.device());
  }
  return otherwise;
}

/// Packed in the source's order, a block is as few runs as the source allows.
NamedTensors in_source_order(NamedTensors tensors, const Layout& source) {
  std::ranges::stable_sort(tensors, {}, [&](const auto& named) {
    const Layout::Entry* entry = source.find(named.first);
    return entry == nullptr ? UINT64_MAX : entry->view.offset;
  });
  return tensors;
}

/// Checkpoints do carry extra tensors. But one that differs from a model's only in its numbers
/// belongs to a block that the model lacks, and most likely to another model.
void warn_of_missing_blocks(const Source& source, const NamedTensors& tensors) {
  const auto without_numbers = [](std::string name) {
    std::erase_if(name, [](char c) { return c >= '0' && c <= '9'; });
    return name;
  };
  std::unordered_set<std::string> names;
  std::unordered_set<std::string> kinds;
  for (const auto& [name, tensor] : tensors) {
    names.insert(name);
    kinds.insert(without_numbers(name));
  }
  for (const Layout::Entry& entry : source.layout().entries()) {
    if (!names.contains(entry.name) && kinds.contains(without_numbers(entry.name))) {
      warn(text(source.describe(), " has ", quote(entry.name),
                ", which the model has no place for"));
      return;
    }
  }
}

}  // namespace

class Streamer::State {
 public:
  State(const ModelState& model, OffloadOptions options)
      : names_(std::move(options.blocks)),
        source_(std::move(options.source)),
        device_(options.device ? to_device(*options.device) : device_of(model.parameters)),
        home_(home_of(model, device_)) {
    const Partition parts = partition(model, names_);
    const NamedTensors tensors = source_ ? model.named_as_in(source_->layout()) : model.all();
    const NamedTensors resident = select(tensors, parts.resident);
    const Layout resident_layout = pack_layout(describe(resident));
    if (source_) {
      check_can_fill(*source_, resident_layout);
      warn_of_missing_blocks(*source_, tensors);
    } else {
      keep_in_host_memory(tensors, parts);
    }
    for (size_t block = 0; block < names_.size(); ++block) {
      add_block(names_[block], select(tensors, parts.blocks[block]));
    }
    const std::optional<TensorSet> pulled =
        own_copy_ ? std::nullopt
                  : std::optional(source_->pull(resident_layout, Location::on(device_)));
    NamedTensors strays = model.unsaved;
    if (!pulled) strays.insert(strays.end(), resident.begin(), resident.end());
    std::erase_if(strays, [&](const auto& named) {
      return !options.device || named.second.device() == to_torch(device_);
    });
    const Arena moved = Arena::pack(strays, Location::on(device_));
    ring_ = std::make_unique<SlotRing>(source_, layouts_, options.prefetch, device_);
    stats_ = {{}, names_.size(), ring_->slots(), ring_->slot_bytes(), resident_layout.nbytes()};

    if (pulled) Residency(resident, "").attach(*pulled);
    Residency(strays, "").attach(moved);
    for (Residency& block : blocks_) block.evict(to_torch(device_));
    if (home_ != device_) {
      away_ = resident;
      away_.insert(away_.end(), model.unsaved.begin(), model.unsaved.end());
    }
  }

  const std::vector<std::string>& names() const { return names_; }

  void enter(size_t block) {
    const Turn turn(*this);
    if (!ring_) throw InvalidArgumentError("the streamer has been detached");
    if (block >= blocks_.size()) {
      throw InvalidArgumentError("there is no block ", block, " among ", blocks_.size());
    }
    leave_abandoned_block().check();
    refusal(blocks_[block].find_edit()).check();
    try {
      blocks_[block].attach(ring_->acquire(block));
    } catch (const Error&) {
      ring_->release();
      Status::current().within(text("cannot load the block ", quote(names_[block]))).check();
    } catch (...) {
      ring_->release();
      throw;
    }
    running_ = {block, std::this_thread::get_id()};
  }

  void leave(size_t block) {
    const std::scoped_lock lock(mutex_);
    if (!running_ || running_->block != block || running_->thread != std::this_thread::get_id()) {
      return;
    }
    finish_block().check();
  }

  Stats stats() const {
    const std::scoped_lock lock(mutex_);
    Stats stats = stats_;
    if (ring_) static_cast<SlotRing::Stats&>(stats) = ring_->stats();
    return stats;
  }

  Status detach(bool restore) {
    const Turn turn(*this);
    if (!ring_) return {};
    Status outcome = leave_abandoned_block();
    for (Residency& block : blocks_) {
      if (const auto edited = block.find_edit()) outcome = refusal(edited);
    }
    static_cast<SlotRing::Stats&>(stats_) = ring_->stats();
    std::vector<TensorSet> values;
    try {
      for (const auto& layout : layouts_) {
        if (own_copy_ && home_ == nullptr) {
          values.push_back(*own_copy_);
        } else if (own_copy_ || restore) {
          values.push_back(source_->pull(*layout, Location::on(home_)));
        }
      }
    } catch (const Error&) {
      outcome = Status::current().within(text("the offloaded blocks are left ",
                                              own_copy_ ? "in host memory" : "on the meta device"));
      values.clear();
      if (own_copy_) values.assign(blocks_.size(), *own_copy_);
    }
    const Status returned = attempt([&] { Arena::adopt(away_, Location::on(home_)); });
    if (!returned.ok()) outcome = returned.within("the resident tensors are left where they ran");
    for (size_t block = 0; block < blocks_.size(); ++block) {
      values.empty() ? blocks_[block].forget() : blocks_[block].attach(values[block]);
    }
    away_.clear();
    ring_ = nullptr;
    source_ = nullptr;
    own_copy_.reset();
    blocks_.clear();
    return outcome;
  }

 private:
  struct Running {
    size_t block;
    std::thread::id thread;
  };

  /// The lock, for a call that waits. A wait runs the program's signal handlers, which may call in.
  class Turn {
   public:
    explicit Turn(State& state) : lock_(state.mutex_), taken_(state.turn_taken_) {
      if (std::exchange(taken_, true)) {
        throw InvalidArgumentError("this thread is already waiting in the streamer");
      }
    }
    ~Turn() { taken_ = false; }

   private:
    std::scoped_lock<std::recursive_mutex> lock_;
    bool& taken_;
  };

  static Status refusal(const std::optional<std::string>& edited) {
    if (!edited) return {};
    return {Code::kInvalidArgument,
            text("the offloaded parameter ", quote(*edited), " was changed in place, ",
                 "and the change cannot be kept (detach the streamer first)")};
  }

  void keep_in_host_memory(const NamedTensors& tensors, const Partition& parts) {
    for (const auto& [name, tensor] : tensors) {
      if (tensor.is_meta()) {
        throw InvalidArgumentError("tensor ", quote(name), " is on the meta device, so the model ",
                                   "needs a source");
      }
    }
    Selection streamed;
    for (const Selection& block : parts.blocks) {
      streamed.insert(streamed.end(), block.begin(), block.end());
    }
    const Location where = device_ != nullptr ? Location::pinned(*device_) : Location();
    own_copy_ = borrow(select(tensors, streamed)).packed(where);
    source_ = std::make_shared<HostSource>(*own_copy_);
  }

  void add_block(const std::string& name, NamedTensors tensors) {
    tensors = in_source_order(std::move(tensors), source_->layout());
    layouts_.push_back(std::make_shared<const Layout>(pack_layout(describe(tensors))));
    check_can_fill(*source_, *layouts_.back());
    blocks_.emplace_back(std::move(tensors),
                         text("the block ", quote(name), " is offloaded: its parameters have ",
                              "values only during its forward (detach the streamer first)"));
  }

  Status finish_block() {
    if (!running_) return {};
    const Running running = *running_;
    running_.reset();
    const std::optional<std::string> edited = blocks_[running.block].find_edit();
    blocks_[running.block].evict();
    if (edited) ring_->discard(running.block);
    ring_->release();
    return refusal(edited);
  }

  Status leave_abandoned_block() {
    if (running_ && running_->thread != std::this_thread::get_id()) {
      throw InvalidArgumentError("another thread is running the block ",
                                 quote(names_[running_->block]), "; passes cannot overlap");
    }
    return finish_block();
  }

  const std::vector<std::string> names_;
  mutable std::recursive_mutex mutex_;
  bool turn_taken_ = false;
  std::shared_ptr<const Source> source_;
  /// Where the model runs, and where its values were and go back to. Null for the host.
  Device* const device_;
  Device* const home_;
  /// The resident tensors, if those two differ.
  NamedTensors away_;
  /// The only copy of the blocks' values, when no source was given.
  std::optional<TensorSet> own_copy_;
  std::vector<std::shared_ptr<const Layout>> layouts_;
  std::vector<Residency> blocks_;
  std::unique_ptr<SlotRing> ring_;
  std::optional<Running> running_;
  Stats stats_;
};

Streamer::Streamer(const ModelState& model, OffloadOptions options)
    : state_(std::make_unique<State>(model, std::move(options))) {}

Streamer::Streamer(Streamer&&) noexcept = default;

Streamer::~Streamer() {
  if (!state_) return;
  const Status status = attempt([&] { state_->detach(false).check(); });
  if (!status.ok()) warn(status.within("on dropping a streamer").message());
}

const std::vector<std::string>& Streamer::blocks() const { return state_->names(); }
void Streamer::enter(size_t block) { state_->enter(block); }
void Streamer::leave(size_t block) { state_->leave(block); }
Streamer::Stats Streamer::stats() const { return state_->stats(); }
Status Streamer::detach(bool restore) { return state_->detach(restore); }

}  // namespace towline
