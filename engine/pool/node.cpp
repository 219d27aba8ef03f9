#include <unistd.h>

#include <fstream>

#include <towline/engine/pool/directory.hpp>
#include <towline/engine/pool/node.hpp>

namespace towline {
namespace {

using pool_protocol::ContentId;
using pool_protocol::Verb;

uint64_t default_capacity() {
  uint64_t memory = ::sysconf(_SC_PHYS_PAGES) * page_size();
  if (uint64_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) {
    memory = std::min(memory, limit);
  }
  return memory / 5 * 4;
}

/// One client's drafts and pins, which go when it does.
class PoolService final : public Service {
 public:
  explicit PoolService(Directory& directory) : directory_(directory) {}

  std::string answer(std::string_view request) override {
    Decoder in(request);
    if (const auto version = in.get<uint8_t>(); version != pool_protocol::kVersion) {
      throw MismatchError("the node's pool protocol is version ", int{pool_protocol::kVersion},
                          " and the client's is ", int{version});
    }
    Encoder out;
    switch (in.get<Verb>()) {
      case Verb::kBegin:
        begin(in, out);
        break;
      case Verb::kCommit:
        commit(in.get<ContentId>(), out);
        break;
      case Verb::kDrop:
        drop(in.get<ContentId>());
        break;
      case Verb::kPin:
        pin(in, out);
        break;
      case Verb::kList:
        put_records(out, directory_.list());
        break;
      case Verb::kRemove:
        remove(in, out);
        break;
      default:
        throw FormatError("the node does not know this request");
    }
    return out.take();
  }

 private:
  static void put_records(Encoder& out, const std::vector<VersionInfo>& records) {
    for (const VersionInfo& record : records) pool_protocol::put_record(out, record);
  }

  void begin(Decoder& in, Encoder& out) {
    std::string name(in.get_string());
    const auto draft = directory_.draft(std::move(name), Layout::parse(in.get_string()));
    drafts_.emplace(draft->id, draft);
    out.put(draft->id);
  }

  void commit(ContentId id, Encoder& out) {
    const auto draft = drafts_.extract(id);
    if (!draft) throw NotFoundError("there is no such draft to commit");
    pool_protocol::put_record(out, directory_.commit(draft.mapped()));
  }

  void drop(ContentId id) {
    drafts_.erase(id);
    if (const auto pinned = pins_.find(id); pinned != pins_.end()) pins_.erase(pinned);
  }

  void pin(Decoder& in, Encoder& out) {
    const std::string name(in.get_string());
    const auto content = directory_.find(name, in.get<uint64_t>());
    pins_.emplace(content->id, content);
    out.put(content->id);
    pool_protocol::put_record(out, content->info);
    out.put_string(content->tensors.layout().serialize());
  }

  void remove(Decoder& in, Encoder& out) {
    const std::string name(in.get_string());
    put_records(out, directory_.remove(name, in.get<uint64_t>()));
  }

  Directory& directory_;
  std::map<ContentId, std::shared_ptr<Directory::Content>> drafts_;
  std::multimap<ContentId, std::shared_ptr<const Directory::Content>> pins_;
};

}  // namespace

PoolNode::PoolNode(AgentOptions options, std::optional<uint64_t> capacity)
    : agent_(std::move(options)),
      directory_(std::make_unique<Directory>(agent_, capacity.value_or(default_capacity()))) {
  agent_.serve(std::string(pool_protocol::kService), [directory = directory_.get()] {
    return std::make_unique<PoolService>(*directory);
  });
}

PoolNode::~PoolNode() { agent_.close(); }

VersionInfo PoolNode::adopt(std::string name, TensorSet tensors) {
  return directory_->commit(directory_->draft(std::move(name), std::move(tensors)));
}

}  // namespace towline
