#include <towline/engine/pool/client/pinned_version.hpp>
#include <towline/engine/pool/client/read_changes.hpp>
#include <towline/engine/pool/pool.hpp>
#include <towline/engine/pool/protocol/coverage.hpp>
#include <towline/engine/pool/protocol/requests.hpp>
#include <towline/storage/layout/files/checkpoint_writer.hpp>

namespace towline::pooling {
namespace {

/// Implements Weights for a version in a pool. Its pin keeps the version on the nodes.
class PinnedWeights final : public PinnedVersion,
                            public std::enable_shared_from_this<PinnedWeights> {
 public:
  PinnedWeights(std::shared_ptr<PoolClient> client, Directory::PinnedRecord pinned)
      : client_(std::move(client)),
        pin_(std::move(pinned.pin)),
        record_(std::move(pinned.record)),
        extent_map_(std::make_shared<LiveExtentMap>(record_)),
        contents_(client_->layout_of(*extent_map_)),
        layout_(contents_.tensors) {
    client_->note_seen(record_.info, pinned.seen);
  }

  const VersionInfo& info() const override { return record_.info; }
  uint64_t id() const override { return static_cast<uint64_t>(record_.content); }
  const Layout& layout() const override { return *layout_; }
  std::string describe() const override {
    return text(record_.describe(), " at ", client_->address().str());
  }

  std::map<std::string, std::string> files() const override {
    return read_attached(&VersionLayout::files);
  }
  std::map<std::string, std::string> metadata() const override {
    return read_attached(&VersionLayout::metadata);
  }

  std::shared_ptr<const Plan> plan(const std::shared_ptr<const Layout>& wanted,
                                   const Recipes& recipes) const override {
    std::shared_ptr<const Plan> plan;
    const Status status =
        attempt([&] { plan = client_->plans().reshard(layout_, wanted, recipes); });
    if (!status.ok()) status.within("cannot load from ", describe()).check();
    return plan;
  }

  Transfer read(TensorSet into, const Recipes& recipes, ReadOptions options) const override {
    into.memory().note_write();
    return client_->fetcher()
        .fetch(extent_map_, *plan(into.shared_layout(), recipes), into.memory(), std::move(options))
        .holding(shared_from_this());
  }

  PoolClient& client() const override { return *client_; }
  LiveExtentMap& extent_map() const override { return *extent_map_; }

  void check_not_lost() const override {
    // The nodes can serve a pinned version while the directory is out of reach.
    std::vector<NodeRecord> nodes;
    if (!attempt_unless_interrupted([&] { nodes = client_->directory().nodes(); }).ok()) return;
    const ExtentMap live(live_part(extent_map_->get()->record(), nodes));
    for (uint64_t extent = 0; extent < record_.extents() && record_.info.nbytes > 0; ++extent) {
      if (!live.replicas_of(extent).empty()) continue;
      read_bytes({extent_region(record_, extent).start, 1});
      return;
    }
  }

  bool has_changes() const override { return record_.delta; }

  uint64_t nominal_rate() const override {
    return slowest_rate(client_->peers(), extent_map_->get()->record().addresses());
  }

  std::vector<ChangeAnswer> changes(std::span<const ChangeQuery> queries,
                                    uint64_t rate) const override {
    for (const ChangeQuery& query : queries) {
      if (query.plan.fits(record_.info.nbytes, INT64_MAX)) continue;
      throw InvalidArgumentError("a query's plan reaches past the end of ", describe());
    }
    return read_changes(client_->peers(), *extent_map_->get(), queries, rate);
  }

  std::shared_ptr<const Source> fan_out(const Layout& wanted,
                                        const Recipes& recipes) const override {
    client_->address().check_reachable(client_->agent());
    const auto packed = std::make_shared<const Layout>(pack_layout(wanted));
    Memory copy = client_->mirrors().fill(extent_map_, *plan(packed, recipes), packed->nbytes());
    return std::make_shared<LocalSource>(TensorSet(packed, std::move(copy)));
  }

  void save(const std::filesystem::path& path, const SaveOptions& options) const override {
    write_checkpoint(
        *layout_, [this](const Plan& plan, const Memory& into) { read_checked(plan, into); },
        {contents_.stem(), metadata(), files()}, {path, options.max_shard_size, options.variant},
        options.progress.get());
  }

  TensorSet map() const override {
    if (layout_->nbytes() == 0) return TensorSet::allocate(layout_);
    const Peer node = connect_local_node();
    // The node may name a share that is evicted before it is mapped. A second request makes the
    // node gather another copy.
    for (bool retried = false;; retried = true) {
      const auto name = kNodeApi.call(node, GatherVersionRequest{record_});
      const std::string grant(name.begin(), name.end());
      std::shared_ptr<Allocation> mapped;
      const Status outcome = attempt_unless_interrupted([&] { mapped = node.map(grant); });
      if (outcome.ok()) return {layout_, Memory(mapped)};
      if (retried || !lacks_share(outcome)) outcome.check();
    }
  }

 private:
  void read_checked(const Plan& plan, const Memory& into) const {
    client_->fetcher().fetch(extent_map_, plan, into, {.checksum = true, .once = true}).finish();
  }

  std::string read_bytes(Region region) const {
    if (region.size == 0) return {};
    const Memory bytes(Allocation::create(region.size));
    read_checked(plan_range(region.start, 0, region.size), bytes);
    return {reinterpret_cast<const char*>(bytes.spans()[0].data), region.size};
  }

  template <class Member>
  std::map<std::string, std::string> read_attached(Member member) const try {
    return (contents_.*member)([this](Region region) { return read_bytes(region); });
  } catch (const FormatError& error) {
    throw FormatError(describe(), " is damaged: ", error.what());
  }

  /// Connects to a node that shares memory with this process. Every process on a host picks the
  /// same node, and prefers one that holds a share.
  Peer connect_local_node() const {
    std::vector<NodeRecord> nodes = client_->directory().nodes();
    std::erase_if(nodes,
                  [here = this_machine()](const NodeRecord& node) { return node.machine != here; });
    std::ranges::stable_sort(nodes, std::greater{}, [&](const NodeRecord& node) {
      const auto share =
          std::ranges::find(record_.shares, node.address, &VersionRecord::Share::address);
      // Holders rank by the order of their shares, which a later copy does not change.
      return std::pair(!node.leaving, record_.shares.end() - share);
    });
    std::string why =
        "no node of the pool runs on this host (start one with `towline serve --join`)";
    for (const NodeRecord& node : nodes) {
      try {
        Peer peer = client_->peers().connect(node.address);
        if (peer.backend() == "shm") return peer;
        why = text(peer.address(), " shares no memory with this process: ", peer.route());
      } catch (const ConnectionError& error) {
        why = error.what();
      }
    }
    throw ResourceError("cannot map ", describe(), ": ", why);
  }

  const std::shared_ptr<PoolClient> client_;
  const Directory::LeasedKeyPtr pin_;
  /// This is the record as it was opened. `extent_map_` follows the shares as they move.
  const VersionRecord record_;
  const std::shared_ptr<LiveExtentMap> extent_map_;
  const VersionLayout contents_;
  const std::shared_ptr<const Layout> layout_;
};

}  // namespace

}  // namespace towline::pooling

namespace towline {

std::shared_ptr<const Weights> Pool::open(const std::string& name,
                                          std::optional<uint64_t> version) const {
  return std::make_shared<pooling::PinnedWeights>(
      client_, client_->directory().pin(name, pooling::version_number(version)));
}

std::shared_ptr<const Weights> Pool::wait(const std::string& name, uint64_t after,
                                          std::optional<Duration> timeout) const {
  return std::make_shared<pooling::PinnedWeights>(
      client_,
      client_->directory().pin_next(name, after, client_->find_seen(name, after), timeout));
}

}  // namespace towline
