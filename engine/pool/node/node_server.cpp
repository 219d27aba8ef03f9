#include <algorithm>

#include <towline/common/background.hpp>
#include <towline/common/random.hpp>
#include <towline/common/steps.hpp>
#include <towline/engine/pool/node/change_service.hpp>
#include <towline/engine/pool/node/node_bounce_buffer.hpp>
#include <towline/engine/pool/node/node_server.hpp>
#include <towline/engine/pool/node/share_composer.hpp>
#include <towline/engine/pool/node/share_copy.hpp>
#include <towline/storage/memory/sealed_file.hpp>
#include <towline/transport/rpc/typed_service.hpp>

namespace towline::pooling {
namespace {

/// Returns the same bytes under a new owner. The writable registration dies with that owner, so a
/// sealed share is neither writable through an old key nor pinned twice.
Memory under_new_owner(const Memory& memory) {
  std::vector<Span> spans;
  for (const Span& span : memory.spans()) {
    spans.push_back(
        {span.data, span.size, std::make_shared<Allocation>(span.data, span.size, span.owner)});
  }
  return Memory(std::move(spans));
}

/// This reply keeps alive the bytes that it points to.
struct SharedReplyBytes : TrailingBytes {
  std::shared_ptr<const std::string> owner;
};

}  // namespace

/// Serves one peer. A request that may take long has a `start` method, which runs it as a job.
class NodeServer::NodeService final : public rpc::TypedService<NodeService, NodeApi> {
 public:
  NodeService(NodeServer& server, bool for_reader) : server_(server), for_reader_(for_reader) {}

  Event start(const SweepRequest& request) { return server_.sweep(request.mode); }
  NodeLoad handle(const SweepRequest& /*request*/) { return server_.load(); }

  std::optional<Event> start(const ReserveShareRequest& request) {
    check_may_write();
    const VersionInfo& info = request.draft.info;
    // Touching the recycled pages of a large share would hold up a worker.
    const bool may_wait = info.durable || info.nbytes > node_.memory.room().free() ||
                          (request.draft.delta && info.nbytes > kStepBytes) ||
                          Clock::now() < server_.opens_at_;
    return server_.run_for_draft(may_wait, [&server = server_, draft = request.draft,
                                            layout = std::string(request.layout)]() mutable {
      server.reserve(draft, std::move(layout));
    });
  }

  Event start(ComposeShareRequest request) {
    check_may_write();
    std::string layout(std::exchange(request.layout, {}));
    return server_.drafts_.run(
        [&server = server_, request = std::move(request), layout = std::move(layout)]() mutable {
          server.reserve(request.draft, std::move(layout), &request);
        });
  }

  void handle(AddChangesRequest request) {
    check_may_write();
    add_changes(node_.shares, std::move(request));
  }

  Event start(ReadChangesRequest request) {
    return server_.comparisons_.run([&shares = node_.shares, request = std::move(request)] {
      prepare_changes(shares, request);
    });
  }
  ReadChangesRequest::Reply handle(const ReadChangesRequest& request) {
    return find_wanted_changes(node_.shares, request);
  }

  Event start(const AdoptShareRequest& request) {
    check_may_write();
    return server_.drafts_.run([&server = server_, request] { server.adopt(request); });
  }

  std::optional<Event> start(const SealShareRequest& request) {
    check_may_write();
    const std::optional<HeldVersion> draft = node_.shares.find(request.content);
    const bool may_wait =
        draft && (draft->record->info.durable || draft->record->previous != ContentId{});
    return server_.run_for_draft(node_.leaving || may_wait,
                                 [&server = server_, request] { server.seal(request.content); });
  }

  SharedReplyBytes handle(const GetLayoutRequest& request) {
    const std::optional<HeldVersion> version = node_.shares.find(request.content);
    if (!version || !version->layout) throw NotFoundError("it holds no such version");
    return {{*version->layout}, version->layout};
  }

  Event start(const GatherVersionRequest& asked) {
    return server_.gather(asked.record, for_reader_);
  }
  Trailing<char> handle(const GatherVersionRequest& asked) {
    const auto whole = node_.shares.find_mappable(asked.record.content);
    if (!whole || !whole->filled.done()) throw NotFoundError("it was freed as it was gathered");
    return {whole->grant.begin(), whole->grant.end()};
  }

  Event start(const CopyShareRequest& request) {
    check_may_write();
    return server_.copy(request.sources, request.spec);
  }

  ShareList handle(const ListSharesRequest& request) {
    return {node_.self.id, node_.held_shares(request.content)};
  }

  Event start(const OpenReadBufferRequest& request) {
    return server_.disk_jobs_.run(
        [buffer = add_buffer(request.buffer)] { buffer->open_to_read(); });
  }

  void handle(const OpenWriteBufferRequest& request) {
    check_may_write();
    add_buffer(request.buffer)->open_to_write();
  }

  std::optional<Event> start(CloseBufferRequest request) {
    const auto closed = buffers_.extract(request.id);
    if (!closed && !request.written.empty()) throw NotFoundError("it has no such window");
    if (!closed) return std::nullopt;
    // Revoking waits for the peer, so it is a job even when nothing was written.
    return server_.disk_jobs_.run(
        [buffer = std::move(closed.mapped()), runs = std::move(request.written)] {
          if (!runs.empty()) buffer->store(runs);
        });
  }

 private:
  void check_may_write() const {
    if (for_reader_) refuse_reader("change what a node holds");
  }

  std::shared_ptr<NodeBounceBuffer> add_buffer(const BounceBufferSpec& spec) {
    return buffers_[spec.id] =
               std::make_shared<NodeBounceBuffer>(node_, server_.bounce_quota_, spec);
  }

  NodeServer& server_;
  NodeContext& node_ = server_.node_;
  const bool for_reader_;
  std::map<uint64_t, std::shared_ptr<NodeBounceBuffer>> buffers_;
};

std::unique_ptr<Service> NodeServer::make_service(bool for_reader) {
  return std::make_unique<NodeService>(*this, for_reader);
}

void NodeServer::stop() {
  for (JobPool* jobs : {&waits_, &copies_, &hand_overs_, &drafts_, &disk_jobs_, &comparisons_})
    jobs->stop();
}

NodeLoad NodeServer::load() const {
  NodeLoad load{node_.memory.room(),
                node_.folder ? node_.folder->room() : QuotaUsage{},
                node_.repairing,
                {node_.shares.list_sharing_memory()}};
  load.memory.used = std::max(load.memory.used - std::min(load.memory.used, stores_.idle()),
                              load.memory.reclaimable);
  return load;
}

Quota::ChargePtr NodeServer::take_memory(const std::string& name, uint64_t size) {
  if (size > node_.memory.room().free()) stores_.trim();
  return evictor_.take(node_.memory, name, size);
}

Event NodeServer::sweep(SweepMode how) {
  if (how == SweepMode::kNone) return Transfer::all({}).read_only();
  if (how == SweepMode::kOnce) return reconciler_.sweep();
  return waits_.run([this] {
    reconciler_.sweep().wait();
    pause_until(std::max(reconciler_.settles_at(), opens_at_));
    reconciler_.sweep().wait();
  });
}

std::optional<Event> NodeServer::run_for_draft(bool may_wait, std::function<void()> work) {
  if (may_wait) return drafts_.run(std::move(work));
  work();
  return std::nullopt;
}

void NodeServer::reserve(const VersionRecord& record, std::string layout,
                         const ComposeShareRequest* composed) {
  pause_until(opens_at_);
  node_.check_open();
  const auto share = std::ranges::find(record.shares, node_.self.id, &VersionRecord::Share::node);
  if (share == record.shares.end())
    throw ConnectionError("the node has just restarted (publish again)");
  auto draft = HeldVersion::of(record, std::move(layout));
  const uint64_t size = share_size(record, share->arc);
  HeldCopy copy{.sealed = false};
  if (record.info.durable) {
    DataFolder& folder = node_.data_folder();
    copy.file = folder.create_share(draft.header(share->arc),
                                    evictor_.take(folder.quota(), record.info.name, size));
  }
  draft.takes_changes = composed != nullptr && composed->takes_changes;
  std::optional<ShareComposer> composer;
  if (composed != nullptr) composer.emplace(node_, *composed, share->arc);
  std::unique_ptr<ResidentMemory> resident;
  try {
    const uint64_t own = composer ? composer->own_size() : size;
    Quota::ChargePtr charge = take_memory(record.info.name, own);
    const bool is_written = !composer || draft.takes_changes;
    // A trainer's versions soon replace each other, so they give up shared memory for a faster
    // fill.
    resident =
        is_written && record.delta
            ? std::make_unique<ResidentMemory>(
                  std::move(charge), Memory(recycler_.allocate(record, share->arc, *draft.layout)))
            : ResidentMemory::allocate(own, std::move(charge));
    if (is_written) {
      resident->grant = node_.agent.expose(
          record.grant(share->arc), TensorSet::of_bytes(under_new_owner(resident->memory)), true);
    }
  } catch (const ResourceError&) {
    if (!copy.file || draft.takes_changes) throw;
    resident = nullptr;
  }
  if (composer) resident ? composer->fill(*resident) : composer->fill(*copy.file);
  node_.shares.add(draft, share->arc, std::move(copy), std::move(resident));
  if (!draft.takes_changes) return;
  const std::shared_ptr<const ChangeLog> log = change_log_of(node_.shares, record.content);
  if (!log) throw_draft_freed();
  log->steps[0]->begin_unchanged(record, share->arc);
}

void NodeServer::adopt(const AdoptShareRequest& request) {
  const std::optional<HeldVersion> draft = node_.shares.find(request.content);
  if (!draft || draft->copies.size() != 1) throw_draft_freed();
  const auto& [arc, copy] = *draft->copies.begin();
  if (copy.sealed) throw AccessError("a sealed share cannot be replaced");
  if (!copy.memory) throw NotFoundError("the share is on disk only");
  const auto pages = map_sealed_file(fetch_descriptor(request.file), copy.memory->size());
  const Memory memory(std::shared_ptr<Allocation>(slow_to_free(pages), pages.get()));
  // The memory that was reserved has not been touched, so the node never holds both.
  std::unique_ptr<ResidentMemory> resident = node_.shares.exchange(request.content, arc, nullptr);
  if (!resident) throw_draft_freed();
  resident->grant.reset();
  resident->memory = memory;
  node_.shares.exchange(request.content, arc, std::move(resident));
}

void NodeServer::seal(ContentId content) {
  const std::optional<HeldVersion> draft = node_.shares.find(content);
  if (!draft || draft->copies.size() != 1) throw_draft_freed();
  const auto& [arc, copy] = *draft->copies.begin();
  if (copy.sealed) return;
  // The memory is taken out of the table meanwhile, since revoking its grant may wait.
  std::unique_ptr<ResidentMemory> resident = node_.shares.exchange(content, arc, nullptr);
  if (resident) {
    resident->grant.reset();
    uint64_t written = 0;
    for (const Span& span : copy.file ? resident->memory.spans() : std::span<const Span>()) {
      copy.file->write(written / draft->record->extent_size, {span.data, span.size});
      written += span.size;
    }
    resident->expose(node_.agent, draft->record->grant(arc));
  }
  if (copy.file) copy.file->commit();
  node_.shares.exchange(content, arc, std::move(resident));
  if (!node_.shares.edit(content, arc, [](HeldCopy& held) { held.sealed = true; })) {
    if (copy.file) copy.file->remove();
    throw_draft_freed();
  }
  // The commit may remove the previous version. If readers have been asking for changes, the two
  // are compared now. Otherwise that waits for the first reader who asks.
  const std::shared_ptr<const ChangeLog> log = change_log_of(node_.shares, content);
  const auto is_wanted = [](const auto& step) { return step->is_wanted.load(); };
  if (log && std::ranges::any_of(log->steps, is_wanted)) {
    // If that fails, readers read densely.
    static_cast<void>(attempt([&] { log->steps[0]->complete(node_.shares); }));
  }
  if (node_.leaving) drainer_.preserve_draft(content);
}

Event NodeServer::gather(const VersionRecord& asked, bool for_reader) {
  const Event gathered;
  const auto pass_on = [gathered](const Status& outcome) { gathered.set(outcome); };
  const auto begin = [this, asked, for_reader, pass_on] {
    // Other processes will map the copy, so a record that a reader sent is not trusted.
    std::optional<VersionRecord> record = asked;
    if (for_reader) {
      const std::optional<HeldVersion> held = node_.shares.find(asked.content);
      record = held ? *held->record : node_.directory.find(asked.info.name, asked.content);
    }
    if (!record) refuse_reader("have a node gather a version that has been removed");
    begin_gathering(*record).filled.on_end(pass_on);
  };
  drafts_.run(begin).on_end([pass_on](const Status& begun) {
    if (!begun.ok()) pass_on(begun);
  });
  return gathered;
}

ShareTable::MappableCopy NodeServer::begin_gathering(const VersionRecord& record) {
  const std::scoped_lock one_at_a_time(gathering_);
  if (auto found = node_.shares.find_mappable(record.content)) return std::move(*found);
  node_.shares.set_gathered(record, nullptr);  // This frees a copy that failed to fill.
  auto whole = std::make_unique<ResidentMemory>();
  whole->charge = take_memory(record.info.name, record.info.nbytes);
  whole->memory = Memory(Allocation::create(record.info.nbytes, Sharing::kShared));
  const Plan everything = plan_range(0, 0, record.info.nbytes);
  const Transfer& filling = whole->filling.emplace(
      node_.fetcher.fetch(std::make_shared<LiveExtentMap>(record), everything, whole->memory));
  ShareTable::MappableCopy begun{
      text(record.grant(record.whole()), '/', hex(random_value<uint64_t>())), filling.read_only()};
  whole->expose(node_.agent, begun.grant);
  node_.shares.set_gathered(record, std::move(whole));
  return begun;
}

Event NodeServer::copy(const VersionRecord& sources, CopySpec spec) {
  return (spec.urgent != 0 ? hand_overs_ : copies_).run([this, sources, spec] {
    if (share_size(sources, sources.checked(spec.arc)) > node_.memory.room().free()) stores_.trim();
    copy_share(node_, evictor_, sources, spec);
    // The share is entered in the record now, or else when the directory is back.
    static_cast<void>(attempt([&] { reconciler_.sweep().wait(node_.period); }));
  });
}

}  // namespace towline::pooling
