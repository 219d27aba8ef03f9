#include <utility>

#include <towline/common/random.hpp>
#include <towline/engine/base/read_ahead.hpp>
#include <towline/engine/pool/client/mirror.hpp>
#include <towline/engine/pool/protocol/mirror_messages.hpp>
#include <towline/storage/memory/checksum.hpp>
#include <towline/transport/reader_token.hpp>
#include <towline/transport/rpc/typed_service.hpp>

namespace towline::pooling {
namespace {

std::string swarm_of(const VersionRecord& record, const Plan& plan, uint64_t size) {
  Checksum sum;
  sum.add(std::as_bytes(std::span(&size, 1)));
  sum.add(std::as_bytes(std::span(plan.runs())));
  return text(hex(record.content), '-', hex(sum.value()));
}

}  // namespace

/// Tracks which chunks of each mirror have landed. It holds no agent or grant, so a service may be
/// its last owner.
class Mirrors::ChunkProgress {
 public:
  const std::string service = "pool-reader-" + hex(random_value<uint64_t>());

  void add(const std::string& grant, std::vector<Event> landed) {
    const std::scoped_lock lock(mutex_);
    landed_.emplace(grant, std::move(landed));
  }

  void remove(const std::string& grant) {
    const std::scoped_lock lock(mutex_);
    landed_.erase(grant);
  }

  Event landed(const std::string& grant, uint64_t chunk) {
    const std::scoped_lock lock(mutex_);
    const auto found = landed_.find(grant);
    if (found == landed_.end() || chunk >= found->second.size()) {
      throw NotFoundError("the reader has moved on to another version");
    }
    return found->second[chunk];
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::vector<Event>> landed_;
};

/// Answers one later reader, on the agent's workers.
class Mirrors::MirrorService final : public rpc::TypedService<MirrorService, MirrorApi> {
 public:
  explicit MirrorService(std::shared_ptr<ChunkProgress> progress)
      : progress_(std::move(progress)) {}

  Event start(const AwaitChunkRequest& asked) {
    return progress_->landed(asked.grant, asked.chunk);
  }

 private:
  const std::shared_ptr<ChunkProgress> progress_;
};

/// Holds and exposes one mirror. One thread fills it, and then any thread may read its memory.
class Mirrors::Mirror {
 public:
  Mirror(Mirrors& owner, std::string swarm, const Plan& plan, uint64_t size)
      : owner_(owner),
        swarm_(std::move(swarm)),
        chunk_size_(VersionRecord::extent_size_for(size)),
        parts_(plan.split(Plan::Side::kDestination, chunk_size_)),
        landed_((size + chunk_size_ - 1) / chunk_size_),
        memory_(Allocation::create(size)),
        grant_(agent().expose("mirror@" + hex(random_value<uint64_t>()),
                              TensorSet::of_bytes(memory_))) {
    owner_.progress_->add(grant_.name(), landed_);
  }
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  ~Mirror() {
    owner_.progress_->remove(grant_.name());
    for (const Event& chunk : landed_) chunk.set({Code::kCancelled, "the reader gave up"});
  }

  const std::string& swarm() const { return swarm_; }
  const Memory& memory() const { return memory_; }

  void fill(const std::shared_ptr<LiveExtentMap>& extent_map) {
    // The tries are limited, because each earlier reader that has gone costs a timeout.
    constexpr size_t kMaxTries = 3;
    const VersionRecord record = extent_map->get()->record();
    std::vector<std::string> earlier;
    std::tie(earlier, membership_) = owner_.directory_.join_swarm(
        swarm_,
        encode(MirrorAddress{{}, agent().address(), owner_.progress_->service, grant_.name()}));
    // There are as many chains as the holders can feed at full speed, assuming that every part of
    // the version of this size has a swarm of its own.
    const size_t chains = std::max<uint64_t>(
        1, record.addresses().size() * memory_.size() / std::max<uint64_t>(record.info.nbytes, 1));
    for (size_t back = chains; back <= earlier.size() && back < chains + kMaxTries; ++back) {
      if (follow(earlier[earlier.size() - back])) return;
    }
    stream([&](uint64_t chunk) {
      return owner_.fetcher_.fetch(extent_map, parts_[chunk], memory_);
    }).check();
  }

 private:
  const Agent& agent() const { return owner_.peers_.agent(); }

  /// Reads the remaining chunks from an earlier reader. Returns false if it cannot give them all.
  bool follow(std::string_view stored_address) {
    decode<FormatHeader>(stored_address).check();
    const auto reader = decode<MirrorAddress>(stored_address);
    std::optional<Peer> peer;
    try {
      peer = agent().connect(reader.agent);
    } catch (const Error&) {
      return false;
    }
    const auto read = [&](uint64_t chunk) {
      const uint64_t start = chunk * chunk_size_;
      Plan plan = plan_range(start, start, std::min(chunk_size_, memory_.size() - start));
      const auto landed =
          MirrorApi(reader.service).ask(*peer, AwaitChunkRequest{reader.grant, chunk});
      return peer->read_planned(reader.grant, {memory_, std::move(plan), false, landed.answered()});
    };
    return stream(read).ok();
  }

  /// Reads the chunks that have not landed, in order. Returns the failure that stopped it.
  Status stream(const std::function<Transfer(uint64_t chunk)>& read) {
    // More reads in flight would fill no link better, and would hold back the readers that follow.
    constexpr size_t kDepth = 4;
    ReadAhead<Transfer> reads(landed_.size() - next_);
    for (const uint64_t first = next_; next_ < landed_.size(); reads.pop()) {
      reads.fill([&](size_t /*next*/) { return reads.in_flight().size() < kDepth; },
                 [&](size_t number) { return read(first + number); });
      if (Status outcome = outcome_of(reads.in_flight().front()); !outcome.ok()) return outcome;
      landed_[next_++].set();
    }
    parts_.clear();
    return {};
  }

  Mirrors& owner_;
  const std::string swarm_;
  const uint64_t chunk_size_;
  std::map<uint64_t, Plan> parts_;
  const std::vector<Event> landed_;
  uint64_t next_ = 0;
  const Memory memory_;
  const Grant grant_;
  Directory::LeasedKeyPtr membership_;
};

Mirrors::Mirrors(PeerCache& peers, Directory& directory, Fetcher& fetcher)
    : peers_(peers),
      directory_(directory),
      fetcher_(fetcher),
      progress_(std::make_shared<ChunkProgress>()) {}

Memory Mirrors::fill(const std::shared_ptr<LiveExtentMap>& extent_map, const Plan& plan,
                     uint64_t size) {
  std::call_once(served_, [&] {
    peers_.agent().serve(progress_->service, [progress = progress_] {
      return std::make_unique<MirrorService>(progress);
    });
  });
  const VersionRecord record = extent_map->get()->record();
  const auto replace = [&](std::shared_ptr<Mirror> mirror) {
    const std::scoped_lock lock(mutex_);
    return std::exchange(by_name_[record.info.name], std::move(mirror));
  };
  std::string swarm = swarm_of(record, plan, size);
  // Agents with different tokens cannot connect to each other.
  if (is_reader_token(peers_.agent().options().token)) swarm += "-reader";
  std::shared_ptr<Mirror> mirror = replace(nullptr);
  if (!mirror || mirror->swarm() != swarm) {
    mirror = nullptr;  // The old mirror is freed first, so that there are never two.
    mirror = std::make_shared<Mirror>(*this, std::move(swarm), plan, size);
    mirror->fill(extent_map);
  }
  replace(mirror);
  return mirror->memory();
}

void Mirrors::clear() {
  std::unique_lock lock(mutex_);
  const auto dropped = std::exchange(by_name_, {});
  lock.unlock();
}

}  // namespace towline::pooling
