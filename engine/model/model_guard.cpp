#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <map>
#include <utility>

#include <towline/common/process.hpp>
#include <towline/common/wait.hpp>
#include <towline/engine/model/model_guard.hpp>

namespace towline {
namespace {

/// A number for a thread. Unlike a thread's id it is never reused, which matters because a request
/// may outlive the thread that opened it.
using ThreadNumber = uint64_t;
constexpr ThreadNumber kNoThread = 0;

ThreadNumber this_thread() {
  static std::atomic<ThreadNumber> made = kNoThread;
  thread_local const ThreadNumber number = ++made;
  return number;
}

/// The state that all guards share. One lock serves every guard, so that two guards can merge their
/// request tables, and a fork finds all guards in a consistent state. The lock is held only for
/// bookkeeping.
struct GuardGlobals {
  static GuardGlobals& get() {
    static GuardGlobals& all = *new GuardGlobals;  // Threads may outlive the statics.
    return all;
  }

  GuardGlobals() {
    ::pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                     [] {
                       std::construct_at(&get().changed);  // The waiters were the parent's.
                       get().forking_thread = this_thread();
                       get().mutex.unlock();
                     });
  }

  std::mutex mutex;
  std::condition_variable changed;
  ThreadNumber forking_thread = kNoThread;
  ModelGuard::Ticket tickets = 0;
  std::atomic<uint64_t> changes = 0;
};

void wait_until(std::unique_lock<std::mutex>& lock, const std::function<bool()>& ready) {
  if (!ready()) wait_interruptibly(GuardGlobals::get().changed, lock, std::nullopt, ready);
}

void drop_stale_caches(const std::function<void()>& drop) {
  thread_local uint64_t changes_seen = 0;
  const uint64_t changes = GuardGlobals::get().changes;
  if (drop && std::exchange(changes_seen, changes) != changes) drop();
}

}  // namespace

/// The open requests and the change in progress, for one guard or for all the guards that
/// `share_with` has merged. The lock in GuardGlobals protects it.
struct ModelGuard::RequestTable {
  struct GuardedRequest {
    Ticket ticket;
    ThreadNumber thread;
    Depth depth;
    bool is_queued;
    /// True if the request was admitted past a waiting change. Only deeper calls may join such a
    /// request, since otherwise overlapping calls could keep the change waiting for ever.
    bool is_late;
  };

  bool is_any_running() const { return !std::ranges::all_of(requests, &GuardedRequest::is_queued); }

  bool is_this_thread_running() const {
    return std::ranges::any_of(requests, [self = this_thread()](const GuardedRequest& open) {
      return !open.is_queued && open.thread == self;
    });
  }

  bool is_this_thread_in_a_call() const {
    return std::ranges::any_of(requests, [self = this_thread()](const GuardedRequest& open) {
      return open.depth >= kModel && open.thread == self;
    });
  }

  bool can_join(Depth depth) const {
    const auto could_contain_it = [&](const GuardedRequest& open) {
      const bool is_further_out = open.depth < depth;
      const bool is_open_to_any_part = depth > kModel && !open.is_late;
      return !open.is_queued && (is_further_out || is_open_to_any_part);
    };
    return is_this_thread_running() || std::ranges::any_of(requests, could_contain_it);
  }

  Ticket add(Depth depth, bool is_queued) {
    const Ticket ticket = ++GuardGlobals::get().tickets;
    if (depth != kHold && (depth <= kModel || !is_this_thread_in_a_call())) ++calls;
    requests.push_back({ticket, this_thread(), depth, is_queued, is_shut});
    return ticket;
  }

  bool is_queued(Ticket ticket) const {
    const auto found = std::ranges::find(requests, ticket, &GuardedRequest::ticket);
    return found != requests.end() && found->is_queued;
  }

  void remove(Ticket ticket) {
    std::erase_if(requests, [&](const GuardedRequest& open) { return open.ticket == ticket; });
    if (is_shut) GuardGlobals::get().changed.notify_all();
  }

  void add_mark(const std::shared_ptr<const Mark>& mark) {
    auto& last = marks[mark->order()];
    if (!last || last->serial() < mark->serial()) last = mark;
  }

  void add_device(Device* device) {
    if (device != nullptr && std::ranges::count(devices, device) == 0) devices.push_back(device);
  }

  /// In a forked child, drops the requests and the change of the threads that were not copied.
  void reset_after_fork() {
    std::erase_if(requests, [](const GuardedRequest& open) {
      return open.thread != GuardGlobals::get().forking_thread;
    });
    for (ModelGuard* guard : is_shut ? guards : std::vector<ModelGuard*>()) {
      guard->ledger_.set_fault(
          "this process was forked while the model's weights were being changed (load it again)");
    }
    changer = kNoThread;
    is_shut = false;
    refusal = {};
    devices.clear();
    static_cast<void>(new auto(std::exchange(marks, {})));  // The parent destroys the marks.
    process = {};
  }

  std::vector<ModelGuard*> guards;
  std::vector<GuardedRequest> requests = {};
  uint64_t calls = 0;
  /// The thread that has a ChangeScope, if any.
  ThreadNumber changer = kNoThread;
  bool is_shut = false;
  Status refusal = {};
  std::map<const void*, std::function<void()>> deferred = {};
  std::vector<Device*> devices = {};
  /// Maps each stream to the mark at the end of the last request's work on it.
  std::map<const void*, std::shared_ptr<const Mark>> marks = {};
  ProcessMark process = {};
};

ModelGuard::ModelGuard(std::function<void()> drop_caches)
    : drop_caches_(std::move(drop_caches)),
      table_(std::make_shared<RequestTable>(std::vector{this})) {}

ModelGuard::~ModelGuard() {
  const auto held = lock();
  std::erase(table_->guards, this);
}

std::unique_lock<std::mutex> ModelGuard::lock() const {
  std::unique_lock held(GuardGlobals::get().mutex);
  if (table_->process.inherited()) table_->reset_after_fork();
  return held;
}

ModelGuard::Ticket ModelGuard::enter(Depth depth, bool makes_deferred) {
  auto held = lock();
  if (table_->is_shut && table_->changer == this_thread()) {
    // A load hook may call a submodule.
    if (depth > kModel) return 0;
    throw InvalidArgumentError("the model cannot run inside its own reload");
  }
  if (makes_deferred && !table_->deferred.empty() && !table_->can_join(depth)) {
    held.unlock();
    {
      ChangeScope change(*this);
      make_deferred(change);
    }
    held.lock();
  }
  const Ticket ticket = admit(held, depth);
  held.unlock();
  drop_stale_caches(drop_caches_);
  return ticket;
}

ModelGuard::Ticket ModelGuard::admit(std::unique_lock<std::mutex>& held, Depth depth) {
  const Ticket ticket = table_->add(depth, table_->is_shut && !table_->can_join(depth));
  try {
    wait_until(held, [&] { return !table_->is_queued(ticket) || !table_->refusal.ok(); });
    if (table_->is_queued(ticket)) table_->refusal.check();
    for (const ModelGuard* guard : table_->guards) guard->ledger_.verdict().check();
  } catch (...) {
    if (!held) held.lock();
    table_->remove(ticket);
    throw;
  }
  return ticket;
}

std::optional<ModelGuard::Ticket> ModelGuard::enter_nested(Depth depth) {
  const auto held = lock();
  if (!table_->is_this_thread_running()) return std::nullopt;
  return table_->add(depth, false);
}

ModelGuard::Ticket ModelGuard::join(Depth depth) {
  auto held = lock();
  const Ticket ticket = table_->add(depth, false);
  held.unlock();
  drop_stale_caches(drop_caches_);
  return ticket;
}

void ModelGuard::leave(Ticket ticket) {
  auto held = lock();
  if (!table_->devices.empty()) {
    const std::vector<Device*> devices = table_->devices;
    held.unlock();
    Marks work;
    // A failure to mark is ignored. A stream that is capturing a graph runs nothing, and a device
    // that has failed has no work left and reports the failure at its next use.
    for (Device* device : devices) {
      static_cast<void>(attempt([&] { work.push_back(device->current_stream()->mark()); }));
    }
    held.lock();
    for (const auto& mark : work) table_->add_mark(mark);
  }
  table_->remove(ticket);
}

bool ModelGuard::leave_latest() {
  Ticket latest = 0;
  {
    const auto held = lock();
    for (const RequestTable::GuardedRequest& open : table_->requests) {
      if (open.thread == this_thread()) latest = std::max(latest, open.ticket);
    }
  }
  if (latest != 0) leave(latest);
  return latest != 0;
}

uint64_t ModelGuard::calls() const {
  const auto held = lock();
  return table_->calls;
}

bool ModelGuard::is_changed_by_this_thread() const {
  const auto held = lock();
  return table_->changer == this_thread();
}

void ModelGuard::watch(Device* device) {
  const auto held = lock();
  table_->add_device(device);
}

bool ModelGuard::watches(Device* device) const {
  const auto held = lock();
  return std::ranges::count(table_->devices, device) > 0;
}

void ModelGuard::share_with(ModelGuard& other) {
  other.lock().unlock();  // After a fork, locking resets the other guard's table.
  auto held = lock();
  wait_until(held, [&] {
    const auto is_free = [](const RequestTable& table) {
      return table.changer == kNoThread || table.changer == this_thread();
    };
    return table_ == other.table_ || (is_free(*table_) && is_free(*other.table_));
  });
  if (table_ == other.table_) return;
  // If this thread is changing one of the two models, that model's table is kept.
  const bool keeps_own = table_->changer != kNoThread;
  const std::shared_ptr<RequestTable> kept = keeps_own ? table_ : other.table_;
  const std::shared_ptr<RequestTable> dropped = keeps_own ? other.table_ : table_;
  if (dropped->changer != kNoThread) {
    throw InvalidArgumentError("two models cannot be joined while both are being reloaded");
  }
  for (ModelGuard* guard : dropped->guards) kept->guards.emplace_back(guard)->table_ = kept;
  kept->requests.insert(kept->requests.end(), dropped->requests.begin(), dropped->requests.end());
  kept->deferred.merge(dropped->deferred);
  for (Device* device : dropped->devices) kept->add_device(device);
  for (const auto& [stream, mark] : dropped->marks) kept->add_mark(mark);
}

ModelGuard::ChangeScope::ChangeScope(ModelGuard& guard) : guard_(guard) {
  auto held = guard_.lock();
  if (guard_.table_->is_this_thread_running()) {
    throw InvalidArgumentError("this thread holds the weights, so it cannot reload them");
  }
  if (guard_.table_->changer == this_thread()) {
    throw InvalidArgumentError("the model is being reloaded already");
  }
  wait_until(held, [&] { return guard_.table_->changer == kNoThread; });
  guard_.table_->changer = this_thread();
}

void ModelGuard::ChangeScope::shut(Status refusal) {
  auto held = guard_.lock();
  guard_.table_->is_shut = true;
  guard_.table_->refusal = std::move(refusal);
  wait_until(held, [&] { return !guard_.table_->is_any_running(); });
  const auto marks = std::exchange(guard_.table_->marks, {});
  held.unlock();
  for (const auto& [stream, mark] : marks) mark->wait();
}

ModelGuard::ChangeScope::~ChangeScope() {
  auto held = guard_.lock();
  RequestTable& table = *guard_.table_;
  if (std::exchange(table.is_shut, false)) ++GuardGlobals::get().changes;
  table.changer = kNoThread;
  table.refusal = {};
  for (RequestTable::GuardedRequest& request : table.requests)
    request.is_queued = request.is_late = false;
  GuardGlobals::get().changed.notify_all();
  held.unlock();
  drop_stale_caches(guard_.drop_caches_);
}

void ModelGuard::defer(const void* owner, std::function<void()> change) {
  const auto held = lock();
  table_->deferred.erase(owner);
  if (change) table_->deferred.emplace(owner, std::move(change));
}

void ModelGuard::make_deferred(ChangeScope& change) {
  auto held = lock();
  if (table_->deferred.empty()) return;  // Another thread has made the changes.
  held.unlock();
  change.shut();
  held.lock();
  auto due = std::exchange(table_->deferred, {});
  held.unlock();
  try {
    while (!due.empty()) due.extract(due.begin()).mapped()();
  } catch (...) {
    held.lock();
    table_->deferred.merge(due);
    throw;
  }
}

void ModelGuard::make_deferred_if_idle() {
  auto held = lock();
  if (!table_->requests.empty() || table_->changer != kNoThread) return;
  table_->changer = this_thread();
  table_->is_shut = true;
  held.unlock();
  ChangeScope change(*this, std::adopt_lock);
  make_deferred(change);
}

ModelGuard::LockedLedger ModelGuard::ledger() { return {lock(), ledger_}; }

void ModelGuard::check_whole() { ledger()->verdict().check(); }

}  // namespace towline
