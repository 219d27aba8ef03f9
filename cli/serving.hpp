#pragma once

#include <csignal>
#include <iostream>

#include <towline/engine/pool/version_info.hpp>
#include <towline/transport/address.hpp>
#include <towline/transport/options.hpp>

namespace towline::cli {

/// What the commands that listen have in common. From its making on, SIGINT and SIGTERM only end
/// `until_stopped`.
class Serving {
 public:
  explicit Serving(AgentOptions options) : options_(std::move(options)) {
    options_.listen = Address::parse(options_.listen, kDefaultPoolPort).str();
    sigemptyset(&stops_);
    for (const int stop : {SIGINT, SIGTERM}) sigaddset(&stops_, stop);
    ::pthread_sigmask(SIG_BLOCK, &stops_, nullptr);
  }

  const AgentOptions& options() const { return options_; }

  void until_stopped(const std::string& address) const {
    std::cout << "listening on " << address << '\n' << std::flush;
    int received = 0;
    ::sigwait(&stops_, &received);
  }

 private:
  AgentOptions options_;
  sigset_t stops_{};
};

}  // namespace towline::cli
