#include <mutex>

#include <towline/engine/pool/pool.hpp>
#include <towline/engine/pool/protocol.hpp>
#include <towline/transport/address.hpp>

namespace towline {
namespace {

using pool_protocol::ContentId;
using pool_protocol::request;
using pool_protocol::Verb;

std::string call(const Peer& node, Encoder& message) {
  return node.call(pool_protocol::kService, message.take());
}

void drop(const Peer& node, ContentId id) {
  node.send(pool_protocol::kService, request(Verb::kDrop).put(id).take());
}

uint64_t version_number(std::optional<uint64_t> version) {
  if (version == 0) throw InvalidArgumentError("versions count from 1");
  return version.value_or(0);
}

std::vector<VersionInfo> get_records(std::string_view answer) {
  std::vector<VersionInfo> records;
  for (Decoder in(answer); !in.empty();) records.push_back(pool_protocol::get_record(in));
  return records;
}

AgentOptions without_listener(AgentOptions options) {
  options.listen.clear();
  return options;
}

class PinnedWeights final : public Weights, public std::enable_shared_from_this<PinnedWeights> {
 public:
  PinnedWeights(Pool pool, const std::string& name, uint64_t version)
      : pool_(std::move(pool)), node_(pool_.peer()), address_(node_.address()) {
    const std::string answer = pin(node_, name, version);
    Decoder in(answer);
    id_ = in.get<ContentId>();
    info_ = pool_protocol::get_record(in);
    layout_ = Layout::parse(in.get_string());
  }
  PinnedWeights(const PinnedWeights&) = delete;
  PinnedWeights& operator=(const PinnedWeights&) = delete;
  ~PinnedWeights() override { drop(node_, id_); }

  const VersionInfo& info() const override { return info_; }
  const Layout& layout() const override { return layout_; }

  std::string describe() const override {
    return text("version ", info_.version, " of ", quote(info_.name), " at ", address_);
  }

  Transfer read(TensorSet into, std::optional<Event> after) const override {
    const Transfer read = node().read(pool_protocol::grant_name(info_.name, id_), std::move(into),
                                      {.after = std::move(after)});
    return read.holding(shared_from_this());
  }

 private:
  static std::string pin(const Peer& node, const std::string& name, uint64_t version) {
    return call(node, request(Verb::kPin).put_string(name).put(version));
  }

  /// A pin goes with its connection, so a new connection needs a new one.
  Peer node() const {
    std::unique_lock lock(mutex_);
    if (node_.connected()) return node_;
    lock.unlock();
    Peer fresh = pool_.peer();
    const auto found = Decoder(pin(fresh, info_.name, info_.version)).get<ContentId>();
    lock.lock();
    if (found != id_ || node_.connected()) {
      drop(fresh, found);
    } else {
      std::swap(node_, fresh);
    }
    if (found != id_) {
      throw NotFoundError(describe(), " is gone: the node restarted, and that number may now name ",
                          "other weights (open the name again)");
    }
    return node_;
  }

  Pool pool_;
  mutable std::mutex mutex_;
  mutable Peer node_;
  std::string address_;
  ContentId id_{};
  VersionInfo info_;
  Layout layout_;
};

}  // namespace

struct Pool::State {
  State(Agent given, const std::string& address)
      : agent(std::move(given)), node(agent.connect(address)) {}

  Agent agent;
  std::mutex mutex;
  Peer node;
};

Pool::Pool(std::string_view address, Agent agent)
    : state_(std::make_shared<State>(std::move(agent),
                                     Address::parse(address, kDefaultPoolPort).str())) {}

Pool::Pool(std::string_view address, AgentOptions options)
    : Pool(address, Agent(without_listener(std::move(options)))) {}

const Agent& Pool::agent() const { return state_->agent; }

Peer Pool::peer() const {
  std::unique_lock lock(state_->mutex);
  if (state_->node.connected()) return state_->node;
  const std::string address = state_->node.address();
  lock.unlock();  // Threads that find the node gone each wait one timeout, not one after another.
  Peer fresh = state_->agent.connect(address);
  lock.lock();
  if (!state_->node.connected()) std::swap(state_->node, fresh);
  return state_->node;
}

VersionInfo Pool::publish(const std::string& name, const TensorSet& tensors) const {
  return publish(name, tensors.layout(), [&](const Write& write) { write(tensors); });
}

VersionInfo Pool::publish(const std::string& name, const Layout& layout,
                          const std::function<void(const Write&)>& write_all) const {
  const Peer node = peer();
  const auto id =
      Decoder(call(node, request(Verb::kBegin).put_string(name).put_string(layout.serialize())))
          .get<ContentId>();
  try {
    write_all([&](const TensorSet& part) {
      node.write(pool_protocol::grant_name(name, id), part).finish();
    });
  } catch (...) {
    drop(node, id);
    throw;
  }
  return get_records(call(node, request(Verb::kCommit).put(id))).at(0);
}

std::shared_ptr<const Weights> Pool::open(const std::string& name,
                                          std::optional<uint64_t> version) const {
  return std::make_shared<PinnedWeights>(*this, name, version_number(version));
}

std::vector<VersionInfo> Pool::list() const {
  Encoder message = request(Verb::kList);
  return get_records(call(peer(), message));
}

std::vector<VersionInfo> Pool::remove(const std::string& name,
                                      std::optional<uint64_t> version) const {
  return get_records(
      call(peer(), request(Verb::kRemove).put_string(name).put(version_number(version))));
}

}  // namespace towline
