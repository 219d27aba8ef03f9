#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>

namespace towline::test {

/// A real etcd of one member, on loopback. It answers requests once the constructor returns.
class EtcdServer {
 public:
  static bool is_installed();

  EtcdServer();
  EtcdServer(const EtcdServer&) = delete;
  EtcdServer& operator=(const EtcdServer&) = delete;
  ~EtcdServer();

  /// Returns "127.0.0.1:PORT".
  const std::string& address() const { return address_; }

  void kill();
  /// Starts etcd again after `kill`, with the keys that it had or with none.
  void start(bool keep_data);

 private:
  std::filesystem::path folder_;
  std::string address_;
  std::string peer_address_;
  pid_t process_ = 0;
};

}  // namespace towline::test
