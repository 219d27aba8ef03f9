#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

// The stand-in for libfabric offers EFA devices that reach each other within one process. It keeps
// to fi_efa(7) and to the provider's own comparison of its two fabrics, and records any call that
// goes beyond them. It shows that the backend follows those rules, and nothing about real devices.

namespace towline::test {

/// What the stand-in offers, and what it has seen. `EfaControls::mutex` guards it.
struct EfaModel {
  std::vector<std::string> devices = {"efa0", "efa1"};
  uint32_t release = 2U << 16U;
  /// True if the devices do RDMA themselves, so that the fabric `efa-direct` offers it.
  bool direct = true;
  bool built_with_cuda = true;
  bool reaches_gpus = true;
  size_t most_endpoints = 256;
  /// Requests from this device fail.
  std::string broken_device = {};
  /// Requests from this device never complete.
  std::string silent_device = {};
  /// If true, the provider reports errors that belong to no request.
  bool own_packets_fail = false;

  /// The calls that broke a rule.
  std::vector<std::string> faults = {};
  /// The bytes moved, by the initiator's device and then the target's.
  std::map<std::pair<std::string, std::string>, uint64_t> bytes = {};
  /// The devices with which a GPU's memory has been registered, and whether by dma-buf.
  std::map<std::string, bool> gpu_registrations = {};
  uint64_t polls = 0;
  size_t open_objects = 0;
};

struct EfaControls {
  std::recursive_mutex mutex;
  EfaModel model;
};

}  // namespace towline::test

extern "C" [[gnu::visibility("default")]] towline::test::EfaControls* towline_efa_controls();
