#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <span>
#include <string>
#include <thread>

#include <towline/common/descriptor.hpp>

namespace towline::test {

/// Returns a blocking socket that is connected to a port on loopback.
Descriptor connect_loopback(const std::string& address);

/// Returns a socket that listens on loopback, and its address.
std::pair<Descriptor, std::string> listen_loopback();

/// Stands between one peer and an owner in this process, and meddles with the data streams of `tcp`
/// or `shm`. The control channel is never altered.
class Relay {
 public:
  explicit Relay(std::string owner);
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  ~Relay();

  /// Returns the address to which the one peer should connect.
  const std::string& address() const { return address_; }

  /// Holds back the data that the relay has read, as a network might. With `bulk_only`, the express
  /// stream is spared.
  void hold(bool bulk_only = false) { held_from_ = bulk_only ? 2 : 1; }
  /// Holds only what the owner sends, on the control channel too. With `control_only`, it holds
  /// nothing else.
  void hold_answers(bool control_only = false) { answers_held_below_ = control_only ? 1 : kNone; }
  bool holds_data() const { return holds_data_; }
  void release() {
    held_from_ = kNone;
    answers_held_below_ = 0;
  }

  /// Flips a bit in the middle of the next large chunk.
  void flip_a_bit() { flip_ = true; }

 private:
  static constexpr int kNone = 1000;

  void accept(const Descriptor& listener);
  /// Socket 0 is the control channel, and 1 the express stream.
  void join(Descriptor near, Descriptor far, int number);
  void forward(int from, int to, int number, bool answers);
  bool forward_control(int to, std::span<char> chunk);

  std::string owner_;
  std::string address_;
  std::atomic<int> held_from_ = kNone;
  std::atomic<int> answers_held_below_ = 0;
  std::atomic<bool> holds_data_ = false;
  std::atomic<bool> flip_ = false;
  std::atomic<bool> stopped_ = false;
  std::mutex control_mutex_;
  std::mutex mutex_;
  std::list<Descriptor> sockets_;
  std::list<std::jthread> forwarders_;
  std::thread acceptor_;
};

}  // namespace towline::test
