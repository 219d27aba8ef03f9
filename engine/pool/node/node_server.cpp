#include <algorithm>

#include <towline/common/codec.hpp>
#include <towline/common/random.hpp>
#include <towline/engine/pool/node/copier.hpp>
#include <towline/engine/pool/node/node_server.hpp>
#include <towline/engine/pool/node/node_window.hpp>

namespace towline::pooling {
namespace {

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

[[noreturn]] void throw_freed() {
  throw ConnectionError("the node has freed the draft, since the pool's directory lost touch with ",
                        "its publisher (publish it again)");
}

bool is_for_readers(Verb verb) {
  return verb == Verb::kSweep || verb == Verb::kLayout || verb == Verb::kGather ||
         verb == Verb::kShares || verb == Verb::kReadWindow || verb == Verb::kCloseWindow;
}

}  // namespace

/// One peer's requests. Those that may take long are jobs, which `defer` starts.
class NodeServer::Requests final : public Service {
 public:
  Requests(NodeServer& server, bool for_reader) : server_(server), for_reader_(for_reader) {}

  std::optional<Event> defer(std::string_view request) override {
    Decoder in = past_version(request);
    const auto verb = in.get<Verb>();
    if (for_reader_ && !is_for_readers(verb)) refuse_reader("change what a node holds");
    NodeServer& server = server_;
    switch (verb) {
      case Verb::kSweep:
        return server.sweep(in.get<Sweep>());
      case Verb::kReserve: {
        const Record record = Record::parse(in.get_string());
        return server.run_for_draft(
            server.may_wait_to_reserve(record),
            [&server, record, layout = std::string(in.get_string())]() mutable {
              server.reserve(record, std::move(layout));
            });
      }
      case Verb::kSeal: {
        const auto content = in.get<ContentId>();
        const std::optional<Holding> draft = server.node_.shares.find(content);
        return server.run_for_draft(server.node_.leaving || (draft && draft->record->info.durable),
                                    [&server, content] { server.seal(content); });
      }
      case Verb::kGather:
        return server.gather(Record::parse(in.get_string()), for_reader_);
      case Verb::kCopy: {
        const Record sources = Record::parse(in.get_string());
        return server.copy(sources, in.get<CopyOrder>());
      }
      case Verb::kReadWindow:
        return server.window_jobs_.run([window = add_window(in)] { window->open_to_read(); });
      case Verb::kWriteWindow:
        add_window(in)->open_to_write();
        return std::nullopt;
      case Verb::kCloseWindow:
        return close_window(in);
      case Verb::kLayout:
      case Verb::kShares:
        return std::nullopt;
    }
    throw FormatError("the node does not know this request");
  }

  std::string answer(std::string_view request) override {
    Decoder in = past_version(request);
    const auto verb = in.get<Verb>();
    const ShareTable& shares = server_.node_.shares;
    if (verb == Verb::kSweep) return Encoder().put(server_.load()).take();
    if (verb == Verb::kShares) return server_.describe_shares(in.get<ContentId>());
    if (verb == Verb::kLayout) {
      const std::optional<Holding> holding = shares.find(in.get<ContentId>());
      if (!holding || !holding->layout) throw NotFoundError("it holds no such version");
      return *holding->layout;
    }
    if (verb == Verb::kGather) {
      const auto whole = shares.find_whole(Record::parse(in.get_string()).content);
      if (!whole || !whole->filled.done()) throw NotFoundError("it was freed as it was gathered");
      return whole->grant;
    }
    return {};
  }

 private:
  std::shared_ptr<NodeWindow> add_window(Decoder& in) {
    const auto window = std::make_shared<NodeWindow>(server_.node_, server_.windows_, in);
    return windows_[window->id()] = window;
  }

  std::optional<Event> close_window(Decoder& in) {
    const auto closed = windows_.extract(in.get<uint64_t>());
    if (!closed && !in.empty()) throw NotFoundError("it has no such window");
    if (!closed) return std::nullopt;
    // Revoking waits for the peer, so it is a job even when nothing was written.
    return server_.window_jobs_.run(
        [window = std::move(closed.mapped()), runs = std::string(in.rest())] {
          if (!runs.empty()) window->store(Decoder(runs));
        });
  }

  NodeServer& server_;
  const bool for_reader_;
  std::map<uint64_t, std::shared_ptr<NodeWindow>> windows_;
};

std::unique_ptr<Service> NodeServer::make_service(bool for_reader) {
  return std::make_unique<Requests>(*this, for_reader);
}

void NodeServer::stop() {
  for (JobPool* jobs : {&waits_, &copies_, &hand_overs_, &drafts_, &window_jobs_}) jobs->stop();
}

NodeLoad NodeServer::load() const {
  NodeLoad load{node_.memory.room(), node_.folder ? node_.folder->room() : QuotaUsage{},
                node_.repairing};
  load.memory.used = std::max(load.memory.used - std::min(load.memory.used, depot_.idle()),
                              load.memory.reclaimable);
  return load;
}

Quota::ChargePtr NodeServer::take_memory(const std::string& name, uint64_t size) {
  if (size > node_.memory.room().free()) depot_.trim();
  return evictor_.take(node_.memory, name, size);
}

Event NodeServer::sweep(Sweep how) {
  if (how == Sweep::kNone) return Transfer::all({}).read_only();
  if (how == Sweep::kOnce) return sweeper_.sweep();
  return waits_.run([this] {
    sweeper_.sweep().wait();
    pause_until(std::max(sweeper_.settles_at(), opens_at_));
    sweeper_.sweep().wait();
  });
}

std::optional<Event> NodeServer::run_for_draft(bool may_wait, std::function<void()> work) {
  if (may_wait) return drafts_.run(std::move(work));
  work();
  return std::nullopt;
}

bool NodeServer::may_wait_to_reserve(const Record& record) const {
  return record.info.durable || record.info.nbytes > node_.memory.room().free() ||
         Clock::now() < opens_at_;
}

void NodeServer::reserve(const Record& record, std::string layout) {
  pause_until(opens_at_);
  node_.check_open();
  const auto share = std::ranges::find(record.shares, node_.self.id, &Record::Share::node);
  if (share == record.shares.end())
    throw ConnectionError("the node has just restarted (publish again)");
  const Holding draft{std::make_shared<const Record>(record),
                      std::make_shared<const std::string>(std::move(layout))};
  const uint64_t size = share_size(record, share->arc);
  HeldCopy copy{.sealed = false};
  if (record.info.durable) {
    DataFolder& folder = node_.data_folder();
    copy.file = folder.create_share(draft.header(share->arc),
                                    evictor_.take(folder.quota(), record.info.name, size));
  }
  std::unique_ptr<Resident> resident;
  try {
    resident = Resident::allocate(size, take_memory(record.info.name, size));
    resident->grant = node_.agent.expose(
        record.grant(share->arc), TensorSet::of_bytes(under_new_owner(resident->memory)), true);
  } catch (const ResourceError&) {
    if (!copy.file) throw;
    resident = nullptr;
  }
  node_.shares.add(draft, share->arc, std::move(copy), std::move(resident));
}

void NodeServer::seal(ContentId content) {
  const std::optional<Holding> draft = node_.shares.find(content);
  if (!draft || draft->copies.size() != 1) throw_freed();
  const auto& [arc, copy] = *draft->copies.begin();
  if (copy.sealed) return;
  // It is out of the table meanwhile, since revoking may wait.
  std::unique_ptr<Resident> resident = node_.shares.exchange(content, arc, nullptr);
  if (resident) {
    resident->grant.reset();
    if (copy.file) copy.file->write(0, resident->bytes());
    resident->grant =
        node_.agent.expose(draft->record->grant(arc), TensorSet::of_bytes(resident->memory));
  }
  if (copy.file) copy.file->commit();
  node_.shares.exchange(content, arc, std::move(resident));
  if (!node_.shares.edit(content, arc, [](HeldCopy& held) { held.sealed = true; })) {
    if (copy.file) copy.file->remove();
    throw_freed();
  }
  if (node_.leaving) drainer_.secure_draft(content);
}

Event NodeServer::gather(const Record& asked, bool for_reader) {
  const Event gathered;
  const auto pass_on = [gathered](const Status& outcome) { gathered.set(outcome); };
  const auto begin = [this, asked, for_reader, pass_on] {
    // Other processes will map the copy, so a reader's word for what it is does not count.
    std::optional<Record> record = asked;
    if (for_reader) {
      const std::optional<Holding> held = node_.shares.find(asked.content);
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

ShareTable::Whole NodeServer::begin_gathering(const Record& record) {
  const std::scoped_lock one_at_a_time(gathering_);
  if (auto found = node_.shares.find_whole(record.content)) return std::move(*found);
  node_.shares.set_whole(record, nullptr);  // It frees one that could not be filled.
  auto whole = std::make_unique<Resident>();
  whole->charge = take_memory(record.info.name, record.info.nbytes);
  whole->memory = Memory(Allocation::create(record.info.nbytes, Sharing::kShared));
  Plan everything;
  everything.add({0, 0, record.info.nbytes});
  const Transfer& filling = whole->filling.emplace(
      node_.fetcher.fetch(std::make_shared<LiveExtentMap>(record), everything, whole->memory));
  ShareTable::Whole begun{text(record.grant(record.whole()), '/', hex(random_value<uint64_t>())),
                          filling.read_only()};
  whole->grant = node_.agent.expose(begun.grant, TensorSet::of_bytes(whole->memory));
  node_.shares.set_whole(record, std::move(whole));
  return begun;
}

Event NodeServer::copy(const Record& sources, CopyOrder order) {
  return (order.urgent != 0 ? hand_overs_ : copies_).run([this, sources, order] {
    if (share_size(sources, sources.checked(order.arc)) > node_.memory.room().free()) depot_.trim();
    copy_share(node_, evictor_, sources, order);
    // The share is entered in the record now, or else when the directory is back.
    static_cast<void>(attempt([&] { sweeper_.sweep().wait(node_.period); }));
  });
}

std::string NodeServer::describe_shares(ContentId content) const {
  Encoder out;
  out.put(node_.self.id);
  for (const HeldShare& share : node_.held_shares(content)) out.put(share);
  return out.take();
}

}  // namespace towline::pooling
