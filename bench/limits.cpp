// The bare limits: a workload's bytes moved between two processes with no library in the way.
//
//   limits PIECES [join]
//
// PIECES is a file of (source offset, target offset, size) triples of 64-bit numbers. Each line
// "METHOD LANES REPEATS" on standard input moves them, checks every byte, and prints the seconds
// that one repeat took and the CPU seconds of both processes. With `join`, pieces that are
// neighbours in the source go to the kernel as one.

#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <ctime>
#include <fstream>
#include <iostream>
#include <span>
#include <thread>
#include <vector>

namespace {

constexpr size_t kBatch = 256;
constexpr size_t kMaxLanes = 2;
// The CPU clock of another process only advances at a tick or a context switch.
constexpr auto kSettle = std::chrono::milliseconds(20);

enum class Method : uint8_t { kWritev, kVmsplice, kProcessVm, kMemcpy };
constexpr std::array kMethodNames = {"writev", "vmsplice", "process_vm_readv", "memcpy"};

struct Request {
  Method method;
  uint8_t lanes;
};

using Pieces = std::vector<iovec>;

template <class Result>
Result must(Result result) {
  if (result >= 0) return result;
  std::perror("limits");
  std::_Exit(1);
}

/// One side's memory, and the pieces of it that each lane moves.
class Side {
 public:
  using Triple = std::array<uint64_t, 3>;

  Side(const std::vector<Triple>& triples, size_t column) {
    uint64_t size = 0;
    uint64_t total = 0;
    for (const Triple& triple : triples) {
      size = std::max(size, triple.at(column) + triple[2]);
      total += triple[2];
    }
    // Like PyTorch's allocator by default, this gives no advice about huge pages.
    void* base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    must(base == MAP_FAILED ? -1 : 0);
    memory_ = {static_cast<char*>(base), size};

    // The halves have equal bytes, so a piece may be cut in two.
    uint64_t left = total / 2;
    for (const Triple& triple : triples) {
      char* start = &memory_[triple.at(column)];
      const uint64_t first = std::min(left, triple[2]);
      left -= first;
      all_.push_back({start, triple[2]});
      if (first > 0) halves_[0].push_back({start, first});
      if (first < triple[2]) halves_[1].push_back({start + first, triple[2] - first});
    }
  }

  const Pieces& share(size_t lane, size_t lanes) const {
    return lanes == 1 ? all_ : halves_.at(lane);
  }

  void fill() const {
    for (size_t at = 0; at < memory_.size(); ++at) memory_[at] = static_cast<char>(at % 251 + 1);
  }

  void zero() const { std::memset(memory_.data(), 0, memory_.size()); }

  bool equals(const Side& other) const {
    return std::ranges::equal(all_, other.all_, [](const iovec& ours, const iovec& theirs) {
      return std::memcmp(ours.iov_base, theirs.iov_base, ours.iov_len) == 0;
    });
  }

 private:
  std::span<char> memory_;
  Pieces all_;
  std::array<Pieces, kMaxLanes> halves_;
};

bool joins = false;

Pieces at_source(std::span<const iovec> pieces) {
  if (!joins) return {pieces.begin(), pieces.end()};
  Pieces joined;
  for (const iovec& piece : pieces) {
    if (!joined.empty() &&
        static_cast<char*>(joined.back().iov_base) + joined.back().iov_len == piece.iov_base) {
      joined.back().iov_len += piece.iov_len;
    } else {
      joined.push_back(piece);
    }
  }
  return joined;
}

/// Calls a vectored `io` until every piece has moved.
void pump(Pieces pieces, auto io) {
  for (size_t i = 0; i < pieces.size();) {
    size_t moved = must(io(&pieces[i], static_cast<int>(std::min(kBatch, pieces.size() - i))));
    if (moved == 0) std::_Exit(1);
    while (moved > 0 && moved >= pieces[i].iov_len) moved -= pieces[i++].iov_len;
    if (moved > 0) {
      pieces[i] = {static_cast<char*>(pieces[i].iov_base) + moved, pieces[i].iov_len - moved};
    }
  }
}

void serve(int socket, size_t lane, const Side& source) {
  std::array<int, 2> conduit{};
  must(pipe(conduit.data()));
  must(fcntl(conduit[1], F_SETPIPE_SZ, 1 << 20));
  must(write(socket, "!", 1));
  for (Request request{}; recv(socket, &request, sizeof request, MSG_WAITALL) > 0;) {
    pump(at_source(source.share(lane, request.lanes)), [&](iovec* batch, int count) {
      if (request.method == Method::kWritev) return writev(socket, batch, count);
      const ssize_t queued = must(vmsplice(conduit[1], batch, count, 0));
      for (ssize_t sent = 0; sent < queued;) {
        sent += must(splice(conduit[0], nullptr, socket, nullptr, queued - sent, 0));
      }
      return queued;
    });
  }
}

void fetch(Request request, int socket, pid_t owner, const Pieces& from, const Pieces& to) {
  if (request.method == Method::kMemcpy) {
    for (size_t i = 0; i < to.size(); ++i)
      std::memcpy(to[i].iov_base, from[i].iov_base, to[i].iov_len);
  } else if (request.method == Method::kProcessVm) {
    for (size_t i = 0; i < to.size(); i += kBatch) {
      const size_t count = std::min(kBatch, to.size() - i);
      const Pieces remote = at_source({&from[i], count});
      must(process_vm_readv(owner, &to[i], count, remote.data(), remote.size(), 0));
    }
  } else {
    must(write(socket, &request, sizeof request));
    pump(to, [&](iovec* batch, int count) { return readv(socket, batch, count); });
  }
}

/// Runs `body` once for each lane, in parallel. Lane 0 runs on this thread.
void in_parallel(size_t lanes, auto body) {
  std::vector<std::jthread> threads;
  for (size_t lane = 1; lane < lanes; ++lane) threads.emplace_back(body, lane);
  body(0);
}

/// Returns the two ends of a loopback connection.
std::array<int, 2> connect_pair() {
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const int listener = must(socket(AF_INET, SOCK_STREAM, 0));
  must(bind(listener, generic, length));
  must(getsockname(listener, generic, &length));
  must(listen(listener, 1));
  const int near = must(socket(AF_INET, SOCK_STREAM, 0));
  must(connect(near, generic, length));
  const std::array ends{near, must(accept(listener, nullptr, nullptr))};
  close(listener);
  const int on = 1;
  for (const int end : ends) must(setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on));
  return ends;
}

double seconds_on(clockid_t clock) {
  timespec now{};
  must(clock_gettime(clock, &now));
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) / 1e9;
}

int run(const char* path) {
  std::vector<Side::Triple> triples;
  std::ifstream file(path, std::ios::binary);
  for (Side::Triple triple{}; file.read(reinterpret_cast<char*>(&triple), sizeof triple);) {
    triples.push_back(triple);
  }
  const Side source(triples, 0);
  const Side target(triples, 1);
  const std::array sockets{connect_pair(), connect_pair()};
  const pid_t owner = must(fork());
  source.fill();  // The source is filled after the fork, so that each process has pages of its own.
  if (owner == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    in_parallel(kMaxLanes, [&](size_t lane) { serve(sockets.at(lane)[1], lane, source); });
    return 0;
  }
  // The target's pages are first touched in order, as a tensor's are. If the first move touched
  // them, scattered pieces would get neighbouring physical pages.
  target.zero();
  char ready = 0;
  for (const auto& ends : sockets) must(read(ends[0], &ready, 1));
  clockid_t owner_clock{};
  must(-clock_getcpuclockid(owner, &owner_clock));
  const auto cpu = [&] { return seconds_on(CLOCK_PROCESS_CPUTIME_ID) + seconds_on(owner_clock); };

  std::string name;
  size_t lanes = 0;
  for (int repeats = 0; std::cin >> name >> lanes >> repeats;) {
    const auto* method = std::ranges::find(kMethodNames, name);
    if (method == kMethodNames.end() || lanes < 1 || lanes > kMaxLanes) return 2;
    const Request request{static_cast<Method>(method - kMethodNames.begin()),
                          static_cast<uint8_t>(lanes)};
    const double cpu_before = cpu();
    const double start = seconds_on(CLOCK_MONOTONIC);
    in_parallel(lanes, [&](size_t lane) {
      for (int repeat = 0; repeat < repeats; ++repeat) {
        fetch(request, sockets.at(lane)[0], owner, source.share(lane, lanes),
              target.share(lane, lanes));
      }
    });
    const double seconds = seconds_on(CLOCK_MONOTONIC) - start;
    std::this_thread::sleep_for(kSettle);
    const double cpu_seconds = cpu() - cpu_before;
    if (!target.equals(source)) {
      std::cerr << "limits: " << name << " moved wrong bytes\n";
      return 1;
    }
    // The target is zeroed now, as the contenders' are, so that it is no warmer for the next
    // sample.
    target.zero();
    std::cout << seconds / repeats << ' ' << cpu_seconds / repeats << '\n';
  }
  return 0;
}

}  // namespace

int main(int count, char** words) try {
  joins = count == 3 && words[2] == std::string_view("join");
  return count == 2 || joins ? run(words[1]) : 2;
} catch (const std::exception& error) {
  std::cerr << "limits: " << error.what() << '\n';
  return 1;
}
