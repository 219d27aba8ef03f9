#pragma once

#include <sys/types.h>

#include <string>

#include <towline/common/descriptor.hpp>
#include <towline/transport/options.hpp>

namespace towline::test {

/// An agent in a process of its own, which a test can freeze or kill. See remote_agent.cpp for what
/// it can be told.
class Child {
 public:
  explicit Child(const AgentOptions& options);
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

}  // namespace towline::test
