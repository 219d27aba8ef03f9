#pragma once

#include <sys/types.h>

#include <functional>
#include <istream>
#include <string>

#include <towline/common/descriptor.hpp>
#include <towline/transport/options.hpp>

namespace towline::test {

/// An agent in a process of its own, which a test can freeze or kill. remote_agent.cpp lists its
/// commands.
class Child {
 public:
  explicit Child(const AgentOptions& options, const std::string& program = "remote_agent");
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  const std::string& address() const { return address_; }

  /// Sends one line, and returns the line that answers it.
  std::string ask(const std::string& command);

  void freeze() const;
  void thaw() const;
  void kill();

 private:
  std::string read_line();

  pid_t process_ = 0;
  Descriptor socket_;
  std::string address_;
};

/// Runs in the child. It sends `address`, and then answers each line until the parent has gone.
void answer_parent(const std::string& address,
                   const std::function<std::string(std::istream&)>& obey);

/// Runs in the child. It returns the options that the child was given, and makes it end with its
/// parent.
AgentOptions child_options(std::span<char*> words);

}  // namespace towline::test
