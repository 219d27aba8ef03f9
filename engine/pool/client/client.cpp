#include <algorithm>

#include <towline/common/random.hpp>
#include <towline/engine/pool/client/client.hpp>
#include <towline/engine/pool/protocol/requests.hpp>

namespace towline::pooling {

Client::Client(std::string_view address, Agent agent)
    : address_(address),
      roster_(std::move(agent), address_.home()),
      directory_(address_.open(roster_), roster_.agent().options()),
      fetcher_(roster_),
      mirrors_(roster_, directory_, fetcher_) {}

std::shared_ptr<Client> Client::connect(std::string_view address, Agent agent) {
  auto client = make_process_bound<Client>(address, std::move(agent));
  client->directory().ping();
  return client;
}

void Client::close() {
  if (process_.inherited() || closed_.exchange(true)) return;
  fetcher_.close();
  mirrors_.clear();
  directory_.close();
  roster_.close();
}

std::vector<Client::Reply> Client::ask_each(const std::vector<std::string>& addresses,
                                            const std::string& request) {
  std::vector<Event> steps;
  steps.reserve(addresses.size());
  for (const std::string& address : addresses) steps.push_back(roster().dial(address));
  std::vector<std::shared_ptr<std::string>> answers;
  for (size_t index = 0; index < addresses.size(); ++index) {
    answers.push_back(std::make_shared<std::string>());
    if (!outcome_of(steps[index]).ok()) continue;
    if (const std::optional<Peer> peer = roster_.find(addresses[index])) {
      steps[index] = peer->ask(kNodeService, request, answers[index]);
    } else {
      steps[index] = {};
      steps[index].set({Code::kConnection, text(roster_.resolve(addresses[index]), " hung up")});
    }
  }
  std::vector<Reply> replies;
  for (size_t index = 0; index < addresses.size(); ++index) {
    Status status = outcome_of(steps[index]);
    replies.push_back({std::move(status), std::move(*answers[index])});
  }
  return replies;
}

std::vector<Vacancy> Client::survey() {
  directory().flush();
  const std::vector<NodeRecord> nodes = directory_.nodes();
  std::vector<std::string> addresses;
  addresses.reserve(nodes.size());
  for (const NodeRecord& node : nodes) addresses.push_back(node.address);
  const std::vector<Reply> replies = ask_each(addresses, node_request(Verb::kSweep).take());
  std::vector<Vacancy> vacancies;
  for (size_t index = 0; index < nodes.size(); ++index) {
    if (!replies[index].status.ok()) continue;
    Decoder in(replies[index].body);
    vacancies.push_back({nodes[index], in.get<uint64_t>(), in.get<uint64_t>()});
  }
  if (vacancies.empty() && !replies.empty()) replies.front().status.check();
  for (size_t index = 0; index < nodes.size(); ++index) {
    if (!replies[index].status.ok()) roster_.report_loss(addresses[index], replies[index].status);
  }
  return vacancies;
}

std::string Client::fetch_layout(const Record& record) {
  std::vector<Record::Holder> holders = record.holders;
  // Those at hand first, and otherwise any, so that readers do not all ask one node.
  std::ranges::rotate(holders, holders.begin() + random_value<uint16_t>() % std::ssize(holders));
  std::vector<std::string> addresses;
  for (const Record::Holder& holder : holders) {
    addresses.insert(roster_.find(holder.address) ? addresses.begin() : addresses.end(),
                     holder.address);
  }
  Status failure;
  for (const std::string& address : addresses) {
    Reply reply =
        std::move(ask_each({address}, node_request(Verb::kLayout).put(record.content).take())[0]);
    if (reply.status.ok() && digest_of(reply.body) == record.layout_digest)
      return std::move(reply.body);
    failure = reply.status.ok() ? Status(Code::kFormat, "its layout is damaged")
                                : explain_loss(record, roster_.resolve(address), reply.status);
  }
  failure.within(text("cannot open ", record.describe())).check();
  return {};
}

Client::Memo& Client::memo_of(const std::string& name) {
  constexpr size_t kMaxMemos = 64;
  if (memos_.size() >= kMaxMemos && !memos_.contains(name)) memos_.clear();
  return memos_[name];
}

VersionLayout Client::layout_of(const Record& record) {
  std::unique_lock lock(mutex_);
  const Memo last = memo_of(record.info.name);
  if (last.layout.tensors && last.layout_digest == record.layout_digest) return last.layout;
  lock.unlock();
  Layout whole = Layout::parse(fetch_layout(record));
  if (whole.nbytes() != record.info.nbytes) {
    throw FormatError("the pool's record of ", record.describe(), " is damaged");
  }
  VersionLayout layout;
  attempt([&] { layout = VersionLayout::of(std::move(whole), record.info.tensors); })
      .within(text("cannot open ", record.describe()))
      .check();
  if (last.layout.tensors && last.layout.tensors->entries() == layout.tensors->entries()) {
    layout.tensors = last.layout.tensors;
  }
  lock.lock();
  Memo& memo = memo_of(record.info.name);
  memo.layout_digest = record.layout_digest;
  memo.layout = layout;
  return layout;
}

uint64_t Client::highest(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  const auto found = highest_.find(name);
  return found == highest_.end() ? 0 : found->second;
}

void Client::saw(const VersionInfo& info) {
  const std::scoped_lock lock(mutex_);
  uint64_t& highest = highest_[info.name];
  highest = std::max(highest, info.version);
}

}  // namespace towline::pooling
