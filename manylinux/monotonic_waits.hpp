#pragma once

// The wheel's build includes this file before every source.
//
// glibc 2.28 has no pthread_cond_clockwait, so a libstdc++ that was built for it times a condition
// variable's waits by the wall clock. Setting that clock back would then delay a lease's renewal.
// This file has libstdc++ call the host's own function instead, which glibc has had since 2.30.

#include <dlfcn.h>
#include <pthread.h>
#include <time.h>

#define _GLIBCXX_USE_PTHREAD_COND_CLOCKWAIT 1

inline int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex,
                                  clockid_t clock, const timespec* deadline) {
  static const auto hosts_own = reinterpret_cast<decltype(&pthread_cond_clockwait)>(
      ::dlsym(RTLD_DEFAULT, "pthread_cond_clockwait"));
  if (hosts_own != nullptr) return hosts_own(condition, mutex, clock, deadline);

  constexpr long kSecond = 1'000'000'000;
  timespec now{};
  timespec wall{};
  ::clock_gettime(clock, &now);
  ::clock_gettime(CLOCK_REALTIME, &wall);
  const long nanoseconds = wall.tv_nsec + deadline->tv_nsec - now.tv_nsec + kSecond;
  wall.tv_sec += deadline->tv_sec - now.tv_sec - 1 + nanoseconds / kSecond;
  wall.tv_nsec = nanoseconds % kSecond;
  return ::pthread_cond_timedwait(condition, mutex, &wall);
}
