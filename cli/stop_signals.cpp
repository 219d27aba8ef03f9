#include "stop_signals.hpp"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include <towline/common/error.hpp>

namespace towline::cli {
namespace {

std::atomic<int> pending_stop = 0;
std::atomic<bool> next_kills = false;
sem_t stop_arrived;

void die_of(int number) {
  static_cast<void>(std::signal(number, SIG_DFL));
  sigset_t only{};
  ::sigaddset(&only, number);
  ::pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  static_cast<void>(std::raise(number));
  ::_exit(128 + number);  // A container's first process is not killed by its own signal.
}

void note_stop(int number) {
  // A terminal that closes may send two hang-ups, and neither means that the user is impatient.
  if (number == SIGHUP && (pending_stop != 0 || next_kills)) return;
  if (pending_stop.exchange(number) != 0 || next_kills) die_of(number);
  ::sem_post(&stop_arrived);
}

void throw_if_stopped() {
  if (pending_stop != 0) throw CancelledError("interrupted");
}

}  // namespace

StopSignals::StopSignals() : scope_(throw_if_stopped) {
  ::sem_init(&stop_arrived, 0, 0);
  struct sigaction action{};
  action.sa_handler = note_stop;
  action.sa_flags = SA_RESTART;
  for (const int number : {SIGHUP, SIGINT, SIGTERM}) {
    // A shell has its background jobs ignore Ctrl-C, and `nohup` has a command ignore SIGHUP.
    struct sigaction inherited{};
    ::sigaction(number, nullptr, &inherited);
    if (inherited.sa_handler != SIG_IGN) ::sigaction(number, &action, nullptr);
  }
}

void StopSignals::wait() {
  while (pending_stop == 0) ::sem_wait(&stop_arrived);
  next_kills = true;
  pending_stop = 0;
}

void StopSignals::die_if_pending() {
  if (pending_stop != 0) die_of(pending_stop);
}

}  // namespace towline::cli
