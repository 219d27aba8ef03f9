#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include <towline/common/random.hpp>
#include <towline/common/system.hpp>
#include <towline/common/wait.hpp>
#include <towline/storage/cuda/cuda.hpp>
#include <towline/transport/agent.hpp>
#include <towline/transport/backends/catalog.hpp>
#include <towline/transport/control/token.hpp>
#include <towline/transport/runtime/runtime.hpp>

namespace towline {
namespace {

using enum Finding::Verdict;

constexpr const char* kBackendAdvice = "see to the findings above, or choose another backend";
constexpr auto kWaitForRails = std::chrono::seconds(5);

/// Runs `look`, and adds whatever it throws to `found` as a problem. Returns false if it threw.
bool examine(Findings& found, const char* topic, const std::function<void()>& look,
             const char* mend = "") {
  const Status status = attempt(look);
  if (status.code() == Code::kCancelled) status.check();
  if (!status.ok()) found.push_back({kProblem, topic, status.message(), mend});
  return status.ok();
}

Finding describe_settings(const AgentOptions& options) {
  std::string changed;
  for (const Option& option : option_table()) {
    const std::string value = spell_option(options, option);
    if (option.name == "token" || value == spell_option({}, option)) continue;
    changed += text(changed.empty() ? "" : ", ", option.name, '=', printable(value));
  }
  return {kFine, "settings", changed.empty() ? "the defaults" : changed};
}

Finding examine_token(const AgentOptions& options) {
  resolve_token(options);
  if (!options.token.empty()) return {kFine, "token", "given, as by TOWLINE_TOKEN"};
  return {kFine, "token", text("in ", quote(token_path(options).native()))};
}

Finding examine_open_files() {
  constexpr uint64_t kFor256Peers = 4096;
  const uint64_t limit = descriptor_limit();
  if (limit >= kFor256Peers) return {kFine, "open files", std::to_string(limit)};
  return {kNote, "open files", text(limit, ", too few for hundreds of peers"), "ulimit -n 65536"};
}

/// Reads a huge-page setting. `file` lists its choices, and the choice in force is in brackets.
Finding examine_huge_pages(std::string_view memory, std::string_view file,
                           std::string_view wanted) {
  const std::string path = text("/sys/kernel/mm/transparent_hugepage/", file);
  std::ifstream in(path);
  std::string mode;
  if (!std::getline(in, mode, '[') || !std::getline(in, mode, ']')) {
    return {kNote, "huge pages",
            text("none for ", memory, " memory: this kernel has no such setting")};
  }
  const std::string what = text(mode, " for ", memory, " memory");
  if (mode != "never" && mode != "deny") return {kFine, "huge pages", what};
  return {kNote, "huge pages", text(what, ", which is slower to fill and to register"),
          text("echo ", wanted, " > ", path)};
}

/// Returns the first backend that starts and can reach other hosts, or null if there is none.
Backend* choose_for_other_hosts(Runtime& runtime, Findings& found) {
  std::string passed_over;
  bool surprising = false;
  for (const std::string& name : runtime.backend_names()) {
    Backend* backend = nullptr;
    const Status started = attempt([&] { backend = &runtime.backend(name); });
    if (!started.ok()) {
      passed_over += text(" (not ", name, ": ", started.message(), ')');
      surprising |= started.code() != Code::kNotFound;
    } else if (!backend->stays_on_one_host()) {
      found.push_back({surprising ? kProblem : kFine, "backend",
                       text("to other hosts: ", name, passed_over),
                       surprising ? kBackendAdvice : ""});
      return backend;
    }
  }
  found.push_back({kNote, "backend", "to other hosts: none", "set the backend to auto"});
  return nullptr;
}

Finding try_this_host(AgentOptions options) {
  options.listen = AgentOptions().listen;
  options.advertise = "127.0.0.1";
  const Agent agent(std::move(options));
  const auto sample = [] { return TensorSet::of_bytes(Memory(Allocation::create(kMiB))); };
  const TensorSet source = sample();
  std::ranges::fill(source.bytes(""), std::byte{1});
  const Grant grant = agent.expose("sample", source);
  const Peer peer = agent.connect(agent.address());
  peer.read("sample", sample(), {.checksum = true}).wait();
  return {kFine, "backend", text("on this host: ", peer.route())};
}

Finding examine_gpudirect(Device& gpu, Backend& backend) {
  std::string means;
  const Status reached = attempt([&] { means = backend.reach(gpu); });
  if (reached.ok()) {
    std::string ports;
    for (const std::string& port : backend.ports_near(gpu)) {
      ports += text(ports.empty() ? ", through " : " + ", port);
    }
    return {kFine, "GPUDirect", text(gpu.name(), " by ", means, ports)};
  }
  const bool has_nic = reached.code() != Code::kNotFound;
  return {has_nic ? kProblem : kNote, "GPUDirect",
          text("none for ", gpu.name(), ", whose bytes leave this host through pinned memory",
               has_nic ? ": " + reached.message() : ""),
          has_nic
              ? "use NVIDIA's open kernel driver on Linux 5.12 or later, or modprobe nvidia-peermem"
              : "it takes an RDMA backend"};
}

void examine_gpus(Backend* to_other_hosts, Findings& found) {
  int count = 0;
  const Status counted = attempt([&] { count = cuda::device_count(); });
  if (count == 0) {
    const bool has_one = ::access("/dev/nvidiactl", F_OK) == 0;
    found.push_back({has_one ? kNote : kFine, "GPUDirect",
                     text("no GPU can be used", counted.ok() ? "" : ": ", counted.message())});
  }
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    examine(found, "GPU", [&] {
      Device& gpu = cuda::device(ordinal);
      found.push_back({kFine, "GPU", text(gpu.name(), " at ", gpu.bus_id())});
      if (to_other_hosts != nullptr) found.push_back(examine_gpudirect(gpu, *to_other_hosts));
    });
  }
}

/// Returns the shortest of a few round trips. Any agent answers a call, if only with a refusal.
Duration time_round_trip(const Peer& peer) {
  Duration shortest = Duration::max();
  for (int round = 0; round < 10; ++round) {
    const auto began = Clock::now();
    const Status answer = attempt([&] { peer.call("towline.echo", {}); });
    if (answer.code() != Code::kNotFound) answer.check();
    shortest = std::min(shortest, Clock::now() - began);
  }
  return shortest;
}

/// Waits until each rail has come up or failed, and says which port talks to which.
void examine_rails(const Peer& peer, Findings& found) {
  std::vector<RailStatus> rails = peer.rails();
  const auto limit = Clock::now() + kWaitForRails;
  while (std::ranges::any_of(rails, &RailStatus::connecting) && Clock::now() < limit) {
    heed_interrupts();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    rails = peer.rails();
  }
  for (const RailStatus& rail : rails) {
    const std::string ends = text(rail.local_port, " to the peer's ", rail.remote_port);
    if (rail.problem.empty()) {
      const uint64_t rate = std::min(rail.local_rate, rail.remote_rate);
      found.push_back(
          {kFine, "rail",
           text(ends, rate > 0 ? ", " + format_line_rate(rate) : "", ": ", rail.details)});
    } else {
      found.push_back({kNote, "rail", text(ends, " is down: ", rail.problem),
                       "if these ports are on different networks, list the right ones in nic"});
    }
  }
}

}  // namespace

Findings diagnose_host(const AgentOptions& options) {
  Findings found;
  AgentOptions complete;
  if (examine(found, "settings", [&] { complete = complete_options(options); })) {
    found.push_back(describe_settings(complete));
  }
  examine(found, "token", [&] { found.push_back(examine_token(complete)); });
  complete.token =
      std::to_string(random_value<uint64_t>()) + std::to_string(random_value<uint64_t>());

  found.push_back(examine_open_files());
  found.push_back(examine_huge_pages("private", "enabled", "madvise"));
  found.push_back(examine_huge_pages("shared", "shmem_enabled", "advise"));
  for (const CatalogRow& row : backend_catalog()) {
    if (row.check_host == nullptr) continue;
    examine(found, "backend",
            [&] { std::ranges::move(row.check_host(complete), std::back_inserter(found)); });
  }

  std::unique_ptr<Runtime> runtime;
  if (!examine(
          found, "backend", [&] { runtime = std::make_unique<Runtime>(complete); },
          kBackendAdvice)) {
    examine_gpus(nullptr, found);
    return found;
  }
  const std::shared_ptr<void> stopping(nullptr, [&](void* /*nothing*/) { runtime->stop(); });
  examine(found, "backend", [&] { found.push_back(try_this_host(complete)); });
  examine_gpus(choose_for_other_hosts(*runtime, found), found);
  return found;
}

Findings diagnose_path(std::string_view address, const AgentOptions& options) {
  Findings found;
  examine(found, "peer", [&] {
    AgentOptions dialing = options;
    dialing.listen.clear();
    const Peer peer = Agent(std::move(dialing)).connect(address);
    const auto round_trip = std::chrono::ceil<std::chrono::microseconds>(time_round_trip(peer));
    found.push_back(
        {kFine, "peer",
         text(peer.address(), " has the token, and answers in ", round_trip.count(), " us")});
    examine_rails(peer, found);
    found.push_back({kFine, "route", peer.route()});
  });
  return found;
}

}  // namespace towline
