#pragma once

#include <atomic>
#include <string>
#include <thread>

#include <towline/common/descriptor.hpp>

namespace towline::test {

/// A blocking socket to a port on loopback.
Descriptor connect_loopback(const std::string& address);

/// A socket that listens on loopback, and its address.
std::pair<Descriptor, std::string> listen_loopback();

/// Holds up the data between one peer and an owner, while their control channel goes on.
/// For `tcp` it is a relay. For `verbs`, the guest's router drops packets, which the NIC resends.
class DataHold {
 public:
  DataHold(std::string backend, std::string owner);
  DataHold(const DataHold&) = delete;
  DataHold& operator=(const DataHold&) = delete;
  ~DataHold();

  /// Where the one peer should connect.
  const std::string& address() const { return address_; }

  void hold();
  void release();

 private:
  void relay(const Descriptor& listener, const std::string& owner);
  void set(bool held);

  std::string backend_;
  std::string address_;
  std::atomic<bool> held_ = false;
  std::atomic<bool> stopped_ = false;
  std::thread thread_;
};

}  // namespace towline::test
