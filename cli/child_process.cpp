#include "child_process.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>

#include <towline/common/error.hpp>
#include <towline/common/file.hpp>
#include <towline/common/wait.hpp>

namespace towline::cli {
namespace {

/// Returns an in-memory file for a child's output. Unlike a pipe, it never blocks the writer.
Descriptor make_capture() {
  Descriptor file(::memfd_create("towline-child", MFD_CLOEXEC));
  if (!file) throw_errno(errno, "cannot keep a program's output");
  return file;
}

std::string read_capture(const Descriptor& capture) {
  const InputFile file(text("/proc/self/fd/", capture.get()));
  return file.read(0, file.size());
}

pid_t spawn_child(std::vector<std::string>& words, int output, int errors) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  posix_spawn_file_actions_t actions{};
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, errors, STDERR_FILENO);
  ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  pid_t child = 0;
  const int reason =
      ::posix_spawnp(&child, pointers[0], &actions, nullptr, pointers.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (reason != 0) throw_errno(reason, text("cannot run ", quote(words[0])));
  return child;
}

bool await_success(pid_t child) try {
  int status = 0;
  pid_t ended = 0;
  while ((ended = ::waitpid(child, &status, WNOHANG)) == 0) {
    pause_interruptibly(std::chrono::milliseconds(20));
  }
  heed_interrupts_now();  // Ctrl-C ends the child too, and that is no failure of the child's.
  return ended == child && status == 0;
} catch (const CancelledError&) {
  if (::waitpid(child, nullptr, WNOHANG) == 0) {
    ::kill(child, SIGKILL);
    ::waitpid(child, nullptr, 0);
  }
  throw;
}

}  // namespace

ChildResult run_child(std::vector<std::string> words, bool show_errors) {
  const Descriptor output = make_capture();
  const Descriptor errors = make_capture();
  const bool succeeded =
      await_success(spawn_child(words, output.get(), show_errors ? STDERR_FILENO : errors.get()));
  return {succeeded, read_capture(output), read_capture(errors)};
}

}  // namespace towline::cli
