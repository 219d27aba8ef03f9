#include <pthread.h>

#include <csignal>

#include <towline/common/background.hpp>
#include <towline/common/log.hpp>
#include <towline/transport/io/task_thread.hpp>

namespace towline {

std::thread start_task_thread(const std::string& name, std::function<void()> body) try {
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF}) sigdelset(&blocked, fault);
  // A new thread inherits its creator's mask, so the mask is changed here and then restored.
  ::pthread_sigmask(SIG_BLOCK, &blocked, &before);
  const auto restore = [](const sigset_t* mask) { ::pthread_sigmask(SIG_SETMASK, mask, nullptr); };
  const std::unique_ptr<sigset_t, decltype(restore)> restorer(&before, restore);
  return std::thread([name, body = std::move(body)] {
    ::pthread_setname_np(::pthread_self(), name.c_str());
    forbid_slow_frees();
    body();
  });
} catch (const std::system_error& error) {
  throw ResourceError("cannot start a thread: ", error.what());
}

void log_task_failure(const Status& outcome) {
  if (outcome.ok()) return;
  static_cast<void>(attempt([&] { warn(outcome.within("a transport task failed").message()); }));
}

}  // namespace towline
