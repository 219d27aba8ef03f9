#include <deque>
#include <utility>

#include <towline/common/codec.hpp>
#include <towline/common/random.hpp>
#include <towline/engine/pool/client/mirror.hpp>
#include <towline/storage/memory/checksum.hpp>
#include <towline/transport/reader_token.hpp>

namespace towline::pooling {
namespace {

/// Where a reader serves its mirror. A request names the grant and a chunk, and is answered once
/// that has landed.
struct Advert {
  std::string address;
  std::string service;
  std::string grant;

  std::string serialize() const {
    return versioned().put_string(address).put_string(service).put_string(grant).take();
  }
  static Advert parse(std::string_view bytes) {
    Decoder in = past_version(bytes);
    return {std::string(in.get_string()), std::string(in.get_string()),
            std::string(in.get_string())};
  }
};

std::string swarm_of(const Record& record, const Plan& plan, uint64_t size) {
  Checksum sum;
  sum.add(std::as_bytes(std::span(&size, 1)));
  sum.add(std::as_bytes(std::span(plan.runs())));
  return text(hex(record.content), '-', hex(sum.value()));
}

}  // namespace

/// Which chunks have landed. It holds no handle, so a service may be its last owner.
class Mirrors::Board {
 public:
  class Desk final : public Service {
   public:
    explicit Desk(std::shared_ptr<Board> board) : board_(std::move(board)) {}

    std::optional<Event> defer(std::string_view request) override {
      Decoder in = past_version(request);
      const std::string grant(in.get_string());
      const auto chunk = in.get<uint64_t>();
      const std::scoped_lock lock(board_->mutex_);
      const auto found = board_->landed_.find(grant);
      if (found == board_->landed_.end() || chunk >= found->second.size()) {
        throw NotFoundError("the reader has moved on to another version");
      }
      return found->second[chunk];
    }

    std::string answer(std::string_view /*request*/) override { return {}; }

   private:
    std::shared_ptr<Board> board_;
  };

  const std::string service = "pool-reader-" + hex(random_value<uint64_t>());

  void post(const std::string& grant, std::vector<Event> landed) {
    const std::scoped_lock lock(mutex_);
    landed_.emplace(grant, std::move(landed));
  }

  void withdraw(const std::string& grant) {
    const std::scoped_lock lock(mutex_);
    landed_.erase(grant);
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::vector<Event>> landed_;
};

/// One thread fills it, and then any may read its memory.
class Mirrors::Mirror {
 public:
  Mirror(Mirrors& owner, std::string swarm, const Plan& plan, uint64_t size)
      : owner_(owner),
        swarm_(std::move(swarm)),
        chunk_size_(Record::extent_size_for(size)),
        parts_(plan.split(Plan::Side::kDestination, chunk_size_)),
        landed_((size + chunk_size_ - 1) / chunk_size_),
        memory_(Allocation::create(size)),
        grant_(agent().expose("mirror@" + hex(random_value<uint64_t>()),
                              TensorSet::of_bytes(memory_))) {
    owner_.board_->post(grant_.name(), landed_);
  }
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  ~Mirror() {
    owner_.board_->withdraw(grant_.name());
    for (const Event& chunk : landed_) chunk.set({Code::kCancelled, "the reader gave up"});
  }

  const std::string& swarm() const { return swarm_; }
  const Memory& memory() const { return memory_; }

  void fill(const std::shared_ptr<LiveExtentMap>& spread) {
    // A whole chain of readers that have gone would otherwise be tried, each for a timeout.
    constexpr size_t kMaxTries = 3;
    const Record record = spread->get()->record();
    std::vector<std::string> earlier;
    std::tie(earlier, membership_) = owner_.directory_.join_swarm(
        swarm_, Advert{agent().address(), owner_.board_->service, grant_.name()}.serialize());
    // As many chains as the holders can feed at full speed, given that there may be a swarm for
    // each like part of the version.
    const size_t chains = std::max<uint64_t>(
        1, record.addresses().size() * memory_.size() / std::max<uint64_t>(record.info.nbytes, 1));
    for (size_t back = chains; back <= earlier.size() && back < chains + kMaxTries; ++back) {
      if (follow(Advert::parse(earlier[earlier.size() - back]))) return;
    }
    stream([&](uint64_t chunk) {
      return owner_.fetcher_.fetch(spread, parts_[chunk], memory_);
    }).check();
  }

 private:
  const Agent& agent() const { return owner_.peers_.agent(); }

  /// False if the reader cannot give the rest.
  bool follow(const Advert& reader) {
    std::optional<Peer> peer;
    try {
      peer = agent().connect(reader.address);
    } catch (const Error&) {
      return false;
    }
    return stream([&](uint64_t chunk) {
             const uint64_t start = chunk * chunk_size_;
             Plan plan;
             plan.add({start, start, std::min(chunk_size_, memory_.size() - start)});
             const Event there =
                 peer->ask(reader.service, versioned().put_string(reader.grant).put(chunk).take());
             return peer->read_planned(reader.grant, {memory_, std::move(plan), false, there});
           })
        .ok();
  }

  /// Reads the chunks that have not landed, in order. Returns the failure that stopped it.
  Status stream(const std::function<Transfer(uint64_t chunk)>& read) {
    // More would fill no link better, and would hold back the readers that follow.
    constexpr size_t kWindow = 4;
    std::deque<Transfer> window;
    const std::shared_ptr<void> quiet(nullptr, [&](void* /*nothing*/) {
      for (const Transfer& each : window) each.request_stop();
      for (const Transfer& each : window) each.cancel();
    });
    for (; next_ < landed_.size(); window.pop_front()) {
      while (window.size() < kWindow && next_ + window.size() < landed_.size()) {
        window.push_back(read(next_ + window.size()));
      }
      if (Status outcome = outcome_of(window.front()); !outcome.ok()) return outcome;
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
  Directory::ClaimPtr membership_;
};

Mirrors::Mirrors(PeerCache& roster, Directory& directory, Fetcher& fetcher)
    : peers_(roster), directory_(directory), fetcher_(fetcher), board_(std::make_shared<Board>()) {}

Mirrors::~Mirrors() = default;

Memory Mirrors::fill(const std::shared_ptr<LiveExtentMap>& spread, const Plan& plan,
                     uint64_t size) {
  std::call_once(served_, [&] {
    peers_.agent().serve(board_->service,
                         [board = board_] { return std::make_unique<Board::Desk>(board); });
  });
  const Record record = spread->get()->record();
  const auto replace = [&](std::shared_ptr<Mirror> mirror) {
    const std::scoped_lock lock(mutex_);
    return std::exchange(by_name_[record.info.name], std::move(mirror));
  };
  std::string swarm = swarm_of(record, plan, size);
  // Agents with different tokens cannot connect to each other.
  if (is_reader_token(peers_.agent().options().token)) swarm += "-reader";
  std::shared_ptr<Mirror> mirror = replace(nullptr);
  if (!mirror || mirror->swarm() != swarm) {
    mirror = nullptr;  // First, so that there are never two.
    mirror = std::make_shared<Mirror>(*this, std::move(swarm), plan, size);
    mirror->fill(spread);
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
