#include <towline/common/random.hpp>
#include <towline/engine/pool/directory.hpp>
#include <towline/storage/layout/packing.hpp>

namespace towline {
namespace {

constexpr size_t kMaxName = 1024;
// Below this, mapping costs a reader more than copying.
constexpr uint64_t kLeastShared = kMiB;

/// The same bytes under an owner of their own. The writable registration dies with that owner, so a
/// committed version is neither writable through an old key nor pinned twice.
TensorSet under_new_owner(const TensorSet& tensors) {
  std::vector<Span> spans;
  for (const Span& span : tensors.memory().spans()) {
    spans.push_back(
        {span.data, span.size, std::make_shared<Allocation>(span.data, span.size, span.owner)});
  }
  return {tensors.shared_layout(), Memory(std::move(spans))};
}

}  // namespace

Directory::Directory(Agent agent, uint64_t capacity)
    : agent_(std::move(agent)), capacity_(capacity) {}

Directory::~Directory() { names_.clear(); }

std::shared_ptr<Directory::Content> Directory::reserve(std::string name, const Layout& layout) {
  if (name.empty() || name.size() > kMaxName) {
    throw InvalidArgumentError("a name has 1 to ", kMaxName, " bytes, not ", name.size());
  }
  const uint64_t size = layout.nbytes();
  auto content = std::make_shared<Content>();
  content->id = random_value<pool_protocol::ContentId>();
  content->info = {std::move(name), 0, layout.entries().size(), size};
  {
    const std::scoped_lock lock(mutex_);
    if (size > capacity_ - used_) {
      throw ResourceError("the pool is full: ", quote(content->info.name), " needs ",
                          format_bytes(size), ", and ", format_bytes(capacity_ - used_), " of ",
                          format_bytes(capacity_), " are free (remove old versions)");
    }
    used_ += size;
  }
  content->reservation = {nullptr, [this, size](void* /*nothing*/) {
                            const std::scoped_lock lock(mutex_);
                            used_ -= size;
                          }};
  return content;
}

std::shared_ptr<Directory::Content> Directory::draft(std::string name, const Layout& layout) {
  Layout packed = pack_layout(layout);
  auto content = reserve(std::move(name), packed);
  const Sharing sharing = packed.nbytes() < kLeastShared ? Sharing::kPrivate : Sharing::kShared;
  content->tensors = TensorSet::allocate(std::move(packed), sharing);
  content->grant = agent_.expose(pool_protocol::grant_name(content->info.name, content->id),
                                 under_new_owner(content->tensors), true);
  return content;
}

std::shared_ptr<Directory::Content> Directory::draft(std::string name, TensorSet tensors) {
  auto content = reserve(std::move(name), tensors.layout());
  content->tensors = std::move(tensors);
  return content;
}

VersionInfo Directory::commit(const std::shared_ptr<Content>& draft) {
  draft->grant.reset();
  draft->grant =
      agent_.expose(pool_protocol::grant_name(draft->info.name, draft->id), draft->tensors);
  const std::scoped_lock lock(mutex_);
  History& history = names_[draft->info.name];
  draft->info.version = ++history.last;
  history.versions.emplace(history.last, draft);
  return draft->info;
}

const Directory::History& Directory::find_history(const std::string& name, uint64_t version) const {
  const auto found = names_.find(name);
  if (found == names_.end() || found->second.versions.empty()) {
    constexpr size_t kLongest = 200;
    std::string held;
    for (const auto& [other, history] : names_) {
      if (history.versions.empty()) continue;
      held += text(held.empty() ? "" : ", ", held.size() > kLongest ? "..." : quote(other));
      if (held.ends_with("...")) break;
    }
    throw NotFoundError("the pool has no ", quote(name), " (it has ",
                        held.empty() ? "nothing" : held, ")");
  }
  const auto& versions = found->second.versions;
  if (version != 0 && !versions.contains(version)) {
    throw NotFoundError("the pool has no version ", version, " of ", quote(name),
                        " (the newest is ", versions.rbegin()->first, ")");
  }
  return found->second;
}

std::shared_ptr<const Directory::Content> Directory::find(const std::string& name,
                                                          uint64_t version) const {
  const std::scoped_lock lock(mutex_);
  const auto& versions = find_history(name, version).versions;
  return version == 0 ? versions.rbegin()->second : versions.at(version);
}

std::vector<VersionInfo> Directory::list() const {
  const std::scoped_lock lock(mutex_);
  std::vector<VersionInfo> all;
  for (const auto& [name, history] : names_) {
    for (const auto& [number, content] : history.versions) all.push_back(content->info);
  }
  return all;
}

std::vector<VersionInfo> Directory::remove(const std::string& name, uint64_t version) {
  // Declared before the lock, so that revoking and freeing happen after it is released.
  decltype(History::versions) removed;
  const std::scoped_lock lock(mutex_);
  find_history(name, version);
  auto& versions = names_.at(name).versions;
  if (version == 0) {
    removed.swap(versions);
  } else {
    removed.insert(versions.extract(version));
  }
  std::vector<VersionInfo> infos;
  infos.reserve(removed.size());
  for (const auto& [number, content] : removed) infos.push_back(content->info);
  return infos;
}

}  // namespace towline
