#include "support/etcd.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <thread>
#include <vector>

#include <towline/common/error.hpp>
#include <towline/common/random.hpp>
#include <towline/common/units.hpp>

#include "support/relay.hpp"

namespace towline::test {
namespace {

constexpr const char* kEtcd = "/usr/bin/etcd";

bool has_line(const std::filesystem::path& log, std::string_view fragment) {
  std::ifstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    if (line.find(fragment) != std::string::npos) return true;
  }
  return false;
}

}  // namespace

bool EtcdServer::is_installed() { return std::filesystem::exists(kEtcd); }

EtcdServer::EtcdServer()
    : folder_(std::filesystem::temp_directory_path() /
              text("towline-etcd-", random_value<uint64_t>())) {
  {
    const auto clients = listen_loopback();
    address_ = clients.second;
    peer_address_ = listen_loopback().second;
  }
  start(false);
}

EtcdServer::~EtcdServer() {
  kill();
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

void EtcdServer::start(bool keep_data) {
  if (!keep_data) std::filesystem::remove_all(folder_);
  std::filesystem::create_directories(folder_);
  const std::string log = folder_ / "log";
  std::vector<std::string> words{kEtcd,
                                 "--data-dir=" + (folder_ / "data").string(),
                                 "--listen-client-urls=http://" + address_,
                                 "--advertise-client-urls=http://" + address_,
                                 "--listen-peer-urls=http://" + peer_address_,
                                 "--initial-advertise-peer-urls=http://" + peer_address_,
                                 "--initial-cluster=default=http://" + peer_address_,
                                 "--heartbeat-interval=20",
                                 "--election-timeout=200"};
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(),
                                     O_WRONLY | O_CREAT | O_TRUNC, 0600);
  ::posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  const int reason = ::posix_spawn(&process_, kEtcd, &actions, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  if (reason != 0) throw_errno(reason, "cannot start etcd");
  const auto deadline = Clock::now() + std::chrono::seconds(60);
  while (!has_line(log, "ready to serve client requests")) {
    if (Clock::now() > deadline) throw TimeoutError("etcd did not start; see ", log);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

void EtcdServer::kill() {
  if (process_ == 0) return;
  ::kill(process_, SIGKILL);
  ::waitpid(process_, nullptr, 0);
  process_ = 0;
}

}  // namespace towline::test
