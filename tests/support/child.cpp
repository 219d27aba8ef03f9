#include "support/child.hpp"

#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <vector>

#include <towline/common/error.hpp>

#include "support/devices.hpp"

namespace towline::test {

Child::Child(const AgentOptions& options, const std::string& program) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw_errno(errno, "socketpair");
  }
  socket_ = Descriptor(ends[0]);
  Descriptor theirs(ends[1]);

  std::vector<std::string> words{
      std::filesystem::read_symlink("/proc/self/exe").replace_filename(program),
      test_memory(),
      "gpu_path=" + options.gpu_path,
      "backend=" + options.backend,
      "token=" + options.token,
      "nic=" + options.nic,
      text("rail_timeout=", to_seconds(options.rail_timeout)),
      text("revoke_timeout=", to_seconds(options.revoke_timeout)),
      "listen=" + options.listen,
      text("peer_timeout=", to_seconds(options.peer_timeout)),
      text("connect_timeout=", to_seconds(options.connect_timeout))};
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  // The child also answers on its standard input, since UCX logs to standard output.
  ::posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
  const int reason =
      ::posix_spawn(&process_, arguments[0], &actions, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (reason != 0) throw_errno(reason, "cannot start " + program);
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
  const timeval patience{600, 0};
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  while (true) {
    char c = 0;
    // With a timeout set, the kernel does not restart a read that a signal woke.
    const ssize_t got = ::read(socket_.get(), &c, 1);
    if (got == 0) throw ConnectionError("the child process ended");
    if (got < 0 && errno != EINTR) throw_errno(errno, "the child process gave no answer");
    if (c == '\n') return line;
    if (got == 1) line += c;
  }
}

void Child::freeze() const {
  ::kill(process_, SIGSTOP);
  ::waitpid(process_, nullptr, WUNTRACED);
}

void Child::thaw() const {
  if (process_ != 0) ::kill(process_, SIGCONT);
}

void Child::kill() {
  if (process_ == 0) return;
  ::kill(process_, SIGKILL);
  ::waitpid(process_, nullptr, 0);
  process_ = 0;
}

void answer_parent(const std::string& address,
                   const std::function<std::string(std::istream&)>& obey) {
  std::string answer = address + '\n';
  for (std::string line; ::send(STDIN_FILENO, answer.data(), answer.size(), MSG_NOSIGNAL) > 0 &&
                         std::getline(std::cin, line);) {
    std::istringstream command(line);
    answer = obey(command) + '\n';
  }
}

AgentOptions child_options(std::span<char*> words) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  AgentOptions options;
  use_memory(words[1]).check();
  for (const std::string_view word : words.subspan(2)) {
    set_option(options, word.substr(0, word.find('=')), word.substr(word.find('=') + 1));
  }
  return options;
}

}  // namespace towline::test
