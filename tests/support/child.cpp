#include "support/child.hpp"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <vector>

#include <towline/common/error.hpp>

namespace towline::test {

Child::Child(const AgentOptions& options) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw_errno(errno, "socketpair");
  }
  socket_ = Descriptor(ends[0]);
  Descriptor theirs(ends[1]);

  std::vector<std::string> words{
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("remote_agent"),
      "backend=" + options.backend,
      "token=" + options.token,
      "listen=" + options.listen,
      text("peer_timeout=", to_seconds(options.peer_timeout)),
      text("connect_timeout=", to_seconds(options.connect_timeout))};
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  for (const int standard : {0, 1}) {
    ::posix_spawn_file_actions_adddup2(&actions, theirs.get(), standard);
  }
  const int reason =
      ::posix_spawn(&process_, arguments[0], &actions, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (reason != 0) throw_errno(reason, "cannot start remote_agent");
  theirs = {};
  address_ = read_line();
}

Child::~Child() { kill(); }

std::string Child::ask(const std::string& command) {
  const std::string line = command + '\n';
  ::send(socket_.get(), line.data(), line.size(), MSG_NOSIGNAL);
  return read_line();
}

std::string Child::read_line() {
  std::string line;
  for (char c = 0; ::read(socket_.get(), &c, 1) == 1; line += c) {
    if (c == '\n') return line;
  }
  throw ConnectionError("remote_agent ended");
}

void Child::freeze() const {
  ::kill(process_, SIGSTOP);
  ::waitpid(process_, nullptr, WUNTRACED);
}

void Child::thaw() const { ::kill(process_, SIGCONT); }

void Child::kill() {
  if (process_ == 0) return;
  ::kill(process_, SIGKILL);
  ::waitpid(process_, nullptr, 0);
  process_ = 0;
}

}  // namespace towline::test
