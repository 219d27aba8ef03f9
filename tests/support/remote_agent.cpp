// This is the other process of a test: an agent that takes commands on standard input.
//
//   expose NAME SIZE SEED         a writable tensor "t0"
//   share NAME SIZE SEED          the same, in shared memory
//   expose-part NAME SIZE SEED    the same as expose, in an allocation that holds more
//   expose-created NAME SIZE SEED the same as expose, in memory from cuMemCreate
//   revoke NAME
//   forget NAME                   drops the tensor, and says if it has been "freed" or is "kept"
//   holds NAME SEED               waits for a notice, then "yes" or "no"
//   flood ADDRESS NAME SIZE SEED  writes once, and then again and again until a write fails
//   drain ADDRESS NAME SIZE SEED  the same with reads, which fail if they bring other bytes
//   outcome                       waits for the flood or drain to end, and gives its error
//   leftovers SEED                "clean" if each byte that was drained into is that seed's or zero
//   become USER                   takes another user's id
//   limit-descriptors COUNT

#include <sys/resource.h>

#include <future>
#include <iostream>
#include <map>

#include <towline/transport/agent.hpp>

#include "support/child.hpp"
#include "support/devices.hpp"
#include "support/patterns.hpp"

namespace towline::test {
namespace {

Memory part_of(const Memory& whole, uint64_t size) {
  Span span = whole.spans()[0];
  span.size = size;
  return Memory(std::vector{span});
}

bool holds_or_zero(const TensorSet& tensors, uint64_t seed) {
  const TensorSet expected = TensorSet::allocate(tensors.shared_layout());
  fill(expected, seed);
  return std::ranges::equal(
      on_host(tensors).bytes("t0"), expected.bytes("t0"),
      [](std::byte found, std::byte wanted) { return found == wanted || found == std::byte{}; });
}

class Puppet {
 public:
  explicit Puppet(AgentOptions options) : agent_(std::move(options)) {}

  const std::string& address() const { return agent_.address(); }

  std::string obey(std::istream& line) {
    std::string verb;
    std::string address;
    std::string name;
    int64_t size = 0;
    uint64_t seed = 0;
    line >> verb;
    if ((verb == "expose" || verb == "share") && line >> name >> size >> seed) {
      tensors_[name] =
          shaped({size}, seed).packed(verb == "share" ? Sharing::kShared : test_location());
      grants_.emplace(name, agent_.expose(name, tensors_[name], true));
      return "ok";
    }
    if (verb == "expose-part" && line >> name >> size >> seed) {
      tensors_[name] = {shaped({size}).shared_layout(), part_of(shaped({2 * size}).memory(), size)};
      fill(tensors_[name], seed);
      grants_.emplace(name, agent_.expose(name, tensors_[name], true));
      return "ok";
    }
    if (verb == "expose-created" && line >> name >> size >> seed) {
      grants_.emplace(name, agent_.expose(name, tensors_[name] = created(size, seed), true));
      return "ok";
    }
    if (verb == "leftovers" && line >> seed)
      return holds_or_zero(local_, seed) ? "clean" : "other bytes";
    if (verb == "revoke" && line >> name) return grants_.erase(name) == 1 ? "ok" : "no such grant";
    if (verb == "forget" && line >> name) {
      if (const auto found = tensors_.extract(name))
        forgotten_ = found.mapped().memory().spans()[0].owner;
      return forgotten_.expired() ? "freed" : "kept";
    }
    if (verb == "holds" && line >> name >> seed) {
      agent_.next_notice();
      return holds(tensors_.at(name), seed) ? "yes" : "no";
    }
    if ((verb == "flood" || verb == "drain") && line >> address >> name >> size >> seed) {
      local_ = shaped({size}, seed);
      repeat([peer = agent_.connect(address), verb, name, seed, local = local_] {
        if (verb == "flood") return peer.write(name, local).outcome();
        const Status read = peer.read(name, local).outcome();
        return !read.ok() || holds(local, seed) ? read : Status(Code::kInternal, "wrong bytes");
      });
      return "ok";
    }
    if (uid_t user = 0; verb == "become" && line >> user) return ::setuid(user) == 0 ? "ok" : "no";
    if (rlim_t count = 0; verb == "limit-descriptors" && line >> count) {
      const rlimit limit{count, count};
      return ::setrlimit(RLIMIT_NOFILE, &limit) == 0 ? "ok" : "no";
    }
    return verb == "outcome" ? flood_.get() : "no such command";
  }

 private:
  void repeat(const std::function<Status()>& transfer) {
    transfer().check();
    flood_ = std::async(std::launch::async, [transfer] {
      Status status;
      while (status.ok()) status = transfer();
      return status.message();
    });
  }

  Agent agent_;
  std::map<std::string, Grant> grants_;
  std::map<std::string, TensorSet> tensors_;
  TensorSet local_;
  std::weak_ptr<Allocation> forgotten_;
  std::future<std::string> flood_;
};

}  // namespace
}  // namespace towline::test

int main(int count, char** words) try {
  using namespace towline::test;
  Puppet puppet(child_options({words, static_cast<size_t>(count)}));
  answer_parent(puppet.address(), [&](std::istream& line) { return puppet.obey(line); });
  return 0;
} catch (const std::exception& error) {
  std::cerr << "remote_agent: " << error.what() << '\n';
  return 1;
}
