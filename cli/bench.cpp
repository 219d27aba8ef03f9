#include <algorithm>
#include <numeric>
#include <random>

#include <towline/common/random.hpp>
#include <towline/transport/agent.hpp>

#include "bench_memory.hpp"
#include "bench_report.hpp"
#include "commands.hpp"
#include "serving.hpp"
#include "stop_signals.hpp"

namespace towline::cli {
namespace {

constexpr int64_t kRowBytes = BenchMemory::kRowBytes;
constexpr int64_t kRowWords = BenchMemory::kRowWords;
constexpr int64_t kRowsInAPage = 4;
constexpr auto kLongestTrial = std::chrono::seconds(5);

// The listening side exposes three grants: the number of rows, the rows to read, and the rows to
// write.
constexpr const char* kRows = "towline.bench.rows";
constexpr const char* kSource = "towline.bench.source";
constexpr const char* kSink = "towline.bench.sink";

void run_bench_server(const Arguments& arguments) {
  const std::vector<Device*> gpus = parse_gpus(arguments.gpu);
  const uint64_t size = arguments.size.value_or(256 * kMiB * std::max<size_t>(gpus.size(), 1));
  if (size < kMiB) throw InvalidArgumentError("--size must be at least 1 MiB");
  const auto rows = static_cast<int64_t>(align_down(size / kRowBytes, kRowsInAPage));
  const BenchMemory count(1, {});
  const BenchMemory source(rows, gpus);
  count.words()[0] = rows;
  std::iota(source.words().begin(), source.words().end(), uint64_t{1});
  source.upload();

  const Agent agent(with_default_port(arguments.agent));
  const std::array grants{agent.expose(kRows, count.tensors()),
                          agent.expose(kSource, source.tensors()),
                          agent.expose(kSink, BenchMemory(rows, gpus).tensors(), true)};
  announce("listening", agent.address());
  StopSignals::wait();
}

int64_t ask_for_rows(const Peer& peer) {
  const BenchMemory count(1, {});
  const Status asked = peer.read(kRows, count.tensors()).outcome();
  if (asked.code() == Code::kNotFound) {
    throw NotFoundError(peer.address(), " is an agent, but not a `towline bench`");
  }
  asked.check();
  return static_cast<int64_t>(count.words()[0]);
}

/// Runs the trials on the initiator's side. It checks every byte that it reads, outside the timing.
class BenchClient {
 public:
  BenchClient(Peer peer, std::span<Device* const> gpus)
      : peer_(std::move(peer)),
        rows_(ask_for_rows(peer_)),
        local_(rows_, gpus),
        one_row_(1, gpus.first(gpus.empty() ? 0 : 1)) {}

  BenchResult read_whole() {
    Dims all(rows_);
    std::iota(all.begin(), all.end(), 0);
    return read("read", local_, all, all, {}, 7);
  }

  /// Only the first write is verified. It uses a checksum, and is not timed.
  BenchResult write_whole() {
    std::iota(local_.words().begin(), local_.words().end(), random_value<uint64_t>());
    local_.upload();
    peer_.write(kSink, local_.tensors(), {.checksum = true}).wait();
    return sample("write", rows_, 7, [&] { return timed(&Peer::write, kSink, local_, {}); });
  }

  BenchResult read_pages() {
    const Dims remote = scattered_pages();
    const Dims local = scattered_pages();
    return read("pages", local_, remote, local, {remote, local}, 7);
  }

  BenchResult ping() { return read("ping", one_row_, {0}, {0}, {Dims{0}, Dims{0}}, 2001); }

 private:
  /// Returns the rows of a random quarter of the pages, in random page order.
  Dims scattered_pages() {
    Dims pages(rows_ / kRowsInAPage);
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, random_);
    Dims rows;
    for (const int64_t page : std::span(pages).first(pages.size() / 4)) {
      for (int64_t row = 0; row < kRowsInAPage; ++row) rows.push_back(page * kRowsInAPage + row);
    }
    return rows;
  }

  template <class Start>
  double timed(Start start, const char* grant, const BenchMemory& memory,
               const TransferOptions& options) const {
    const auto began = Clock::now();
    (peer_.*start)(grant, memory.tensors(), options).wait();
    return to_seconds(Clock::now() - began);
  }

  BenchResult read(std::string name, const BenchMemory& into, const Dims& remote, const Dims& local,
                   const TransferOptions& options, size_t most) {
    const auto row = [&](int64_t at) { return into.words().subspan(at * kRowWords, kRowWords); };
    return sample(std::move(name), std::ssize(local), most, [&] {
      for (const int64_t index : local) std::ranges::fill(row(index), 0);
      into.upload();
      const double seconds = timed(&Peer::read, kSource, into, options);
      into.download();
      for (size_t index = 0; index < local.size(); ++index) {
        uint64_t expected = remote[index] * kRowWords;
        if (!std::ranges::all_of(row(local[index]), [&](uint64_t w) { return w == ++expected; })) {
          throw ChecksumError("wrong bytes came from ", peer_.address(), " over ", peer_.route());
        }
      }
      return seconds;
    });
  }

  BenchResult sample(std::string name, int64_t rows, size_t most,
                     const std::function<double()>& take) const {
    take();  // The first run warms up and registers the memory, so it is not counted.
    BenchResult result{std::move(name), static_cast<uint64_t>(rows * kRowBytes)};
    const std::vector<RailStatus> before = peer_.rails();
    const auto limit = Clock::now() + kLongestTrial;
    do {
      heed_interrupts();
      result.samples.push_back(take());
    } while (result.samples.size() < most && Clock::now() < limit);
    std::ranges::sort(result.samples);
    result.rails = peer_.rails();
    for (RailStatus& rail : result.rails) {
      for (const RailStatus& earlier : before) {
        if (earlier.local_port == rail.local_port && earlier.remote_port == rail.remote_port) {
          rail.bytes -= earlier.bytes;
        }
      }
    }
    return result;
  }

  Peer peer_;
  int64_t rows_;
  BenchMemory local_;
  BenchMemory one_row_;
  std::mt19937_64 random_;
};

}  // namespace

void bench(const Arguments& arguments) {
  if (!arguments.peer) {
    run_bench_server(arguments);
    return;
  }
  const std::vector<Device*> gpus = parse_gpus(arguments.gpu);
  AgentOptions options = arguments.agent;
  options.listen.clear();
  const Peer peer = Agent(options).connect(Address::parse(*arguments.peer, kDefaultPoolPort).str());
  BenchClient client(peer, gpus);
  Json results;
  for (const auto trial : {&BenchClient::read_whole, &BenchClient::write_whole,
                           &BenchClient::read_pages, &BenchClient::ping}) {
    const BenchResult result = (client.*trial)();
    results[result.name] = result_as_json(result);
    if (arguments.json) continue;
    print_result(result);
    if (trial != &BenchClient::ping) print_rails(result);
  }
  // The route is printed last, because a rail may have been lost during the trials.
  if (arguments.json) {
    print_json({{"backend", peer.backend()}, {"route", peer.route()}, {"results", results}});
  } else {
    std::cout << "over " << peer.route() << '\n';
  }
}

}  // namespace towline::cli
