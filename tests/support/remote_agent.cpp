// The other process of a test: an agent that takes commands on standard input.
//
//   expose NAME SIZE SEED         a writable tensor "t0"
//   holds NAME SEED               waits for a notice, then "yes" or "no"
//   flood ADDRESS NAME SIZE SEED  writes once, and then again and again until a write fails
//   outcome                       waits for the flood to end, and gives its error

#include <sys/prctl.h>

#include <csignal>
#include <future>
#include <iostream>
#include <map>

#include <towline/transport/agent.hpp>

#include "support/patterns.hpp"

namespace towline::test {
namespace {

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
    if (verb == "expose" && line >> name >> size >> seed) {
      agent_.expose(name, tensors_[name] = shaped({size}, seed), true).keep();
      return "ok";
    }
    if (verb == "holds" && line >> name >> seed) {
      agent_.next_notice();
      return holds(tensors_.at(name), seed) ? "yes" : "no";
    }
    if (verb == "flood" && line >> address >> name >> size >> seed) {
      const auto write = [peer = agent_.connect(address), name, from = shaped({size}, seed)] {
        return peer.write(name, from).outcome();
      };
      write().check();
      flood_ = std::async(std::launch::async, [write] {
        Status status;
        while (status.ok()) status = write();
        return status.message();
      });
      return "ok";
    }
    return verb == "outcome" ? flood_.get() : "no such command";
  }

 private:
  Agent agent_;
  std::map<std::string, TensorSet> tensors_;
  std::future<std::string> flood_;
};

}  // namespace
}  // namespace towline::test

int main(int count, char** words) try {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  towline::AgentOptions options;
  for (const std::string_view word : std::span(words + 1, count - 1)) {
    set_option(options, word.substr(0, word.find('=')), word.substr(word.find('=') + 1));
  }
  towline::test::Puppet puppet(options);
  std::cout << puppet.address() << '\n';
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream command(line);
    std::cout << puppet.obey(command) << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "remote_agent: " << error.what() << '\n';
  return 1;
}
