#include <algorithm>
#include <iomanip>
#include <numeric>
#include <random>

#include <towline/common/random.hpp>
#include <towline/transport/agent.hpp>

#include "commands.hpp"
#include "json.hpp"
#include "serving.hpp"
#include "stop_signals.hpp"

namespace towline::cli {
namespace {

constexpr int64_t kRowBytes = 4 * kKiB;
constexpr int64_t kRowWords = kRowBytes / sizeof(uint64_t);
constexpr int64_t kRowsInAPage = 4;
constexpr auto kLongestTrial = std::chrono::seconds(5);

// The listening side exposes three grants: the number of rows, the rows to read, and the rows to
// write.
constexpr const char* kRows = "towline.bench.rows";
constexpr const char* kSource = "towline.bench.source";
constexpr const char* kSink = "towline.bench.sink";

TensorSet allocate_words(Dims shape) {
  return TensorSet::allocate(
      Layout({{"", View::contiguous(DType::named("uint64"), std::move(shape))}}));
}

std::span<uint64_t> words_of(const TensorSet& tensors) {
  const std::span bytes = tensors.bytes("");
  return {reinterpret_cast<uint64_t*>(bytes.data()), bytes.size() / sizeof(uint64_t)};
}

void run_bench_server(const Arguments& arguments) {
  const uint64_t size = arguments.size.value_or(256 * kMiB);
  if (size < kMiB) throw InvalidArgumentError("--size must be at least 1 MiB");
  const auto rows = static_cast<int64_t>(align_down(size / kRowBytes, kRowsInAPage));
  const TensorSet count = allocate_words({1});
  const TensorSet source = allocate_words({rows, kRowWords});
  words_of(count)[0] = rows;
  std::iota(words_of(source).begin(), words_of(source).end(), uint64_t{1});

  const Agent agent(with_default_port(arguments.agent));
  const std::array grants{agent.expose(kRows, count), agent.expose(kSource, source),
                          agent.expose(kSink, allocate_words({rows, kRowWords}), true)};
  announce("listening", agent.address());
  StopSignals::wait();
}

struct BenchResult {
  std::string name;
  uint64_t bytes;
  /// The samples are times in seconds, sorted from the shortest.
  std::vector<double> samples;

  double median() const { return samples[samples.size() / 2]; }
};

/// Runs the trials on the initiator's side. It checks every byte that it reads, outside the timing.
class BenchClient {
 public:
  explicit BenchClient(Peer peer) : peer_(std::move(peer)) {
    const TensorSet count = allocate_words({1});
    const Status asked = peer_.read(kRows, count).outcome();
    if (asked.code() == Code::kNotFound) {
      throw NotFoundError(peer_.address(), " is an agent, but not a `towline bench`");
    }
    asked.check();
    rows_ = static_cast<int64_t>(words_of(count)[0]);
    local_ = allocate_words({rows_, kRowWords});
  }

  BenchResult read_whole() {
    Dims all(rows_);
    std::iota(all.begin(), all.end(), 0);
    return read("read", all, all, {}, 7);
  }

  /// Only the first write is verified. It uses a checksum, and is not timed.
  BenchResult write_whole() {
    std::iota(words_of(local_).begin(), words_of(local_).end(), random_value<uint64_t>());
    peer_.write(kSink, local_, {.checksum = true}).wait();
    return sample("write", rows_, 7, [&] { return timed(&Peer::write, kSink, {}); });
  }

  BenchResult read_pages() {
    const Dims remote = scattered_pages();
    const Dims local = scattered_pages();
    return read("pages", remote, local, {remote, local}, 7);
  }

  BenchResult ping() { return read("ping", {0}, {0}, {Dims{0}, Dims{0}}, 2001); }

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
  double timed(Start start, const char* grant, const TransferOptions& options) const {
    const auto began = Clock::now();
    (peer_.*start)(grant, local_, options).wait();
    return to_seconds(Clock::now() - began);
  }

  BenchResult read(std::string name, const Dims& remote, const Dims& local,
                   const TransferOptions& options, size_t most) {
    const auto row = [&](int64_t at) {
      return words_of(local_).subspan(at * kRowWords, kRowWords);
    };
    return sample(std::move(name), std::ssize(local), most, [&] {
      for (const int64_t index : local) std::ranges::fill(row(index), 0);
      const double seconds = timed(&Peer::read, kSource, options);
      for (size_t index = 0; index < local.size(); ++index) {
        uint64_t expected = remote[index] * kRowWords;
        if (!std::ranges::all_of(row(local[index]), [&](uint64_t w) { return w == ++expected; })) {
          throw ChecksumError("wrong bytes came from ", peer_.address(), " over ", peer_.route());
        }
      }
      return seconds;
    });
  }

  static BenchResult sample(std::string name, int64_t rows, size_t most,
                            const std::function<double()>& take) {
    take();  // The first run warms up and registers the memory, so it is not counted.
    BenchResult result{std::move(name), static_cast<uint64_t>(rows * kRowBytes), {}};
    const auto limit = Clock::now() + kLongestTrial;
    do {
      heed_interrupts();
      result.samples.push_back(take());
    } while (result.samples.size() < most && Clock::now() < limit);
    std::ranges::sort(result.samples);
    return result;
  }

  Peer peer_;
  int64_t rows_ = 0;
  TensorSet local_;
  std::mt19937_64 random_;
};

void print_result(const BenchResult& result) {
  std::cout << std::left << std::setw(6) << result.name << std::right << std::setw(10)
            << format_bytes(result.bytes) << std::fixed << std::setprecision(3) << std::setw(10)
            << static_cast<double>(result.bytes) / result.median() / 1e9 << " GB/s" << std::setw(11)
            << 1e3 * result.median() << " ms (" << 1e3 * result.samples.front() << " to "
            << 1e3 * result.samples.back() << ", " << result.samples.size() << " samples)\n"
            << std::flush;
}

}  // namespace

void bench(const Arguments& arguments) {
  if (!arguments.peer) {
    run_bench_server(arguments);
    return;
  }
  AgentOptions options = arguments.agent;
  options.listen.clear();
  const Peer peer = Agent(options).connect(Address::parse(*arguments.peer, kDefaultPoolPort).str());
  BenchClient client(peer);
  Json results;
  for (const auto trial : {&BenchClient::read_whole, &BenchClient::write_whole,
                           &BenchClient::read_pages, &BenchClient::ping}) {
    const BenchResult result = (client.*trial)();
    if (!arguments.json) print_result(result);
    results[result.name] = {{"bytes", result.bytes},
                            {"seconds", result.median()},
                            {"least", result.samples.front()},
                            {"most", result.samples.back()},
                            {"samples", result.samples.size()}};
  }
  // The route is printed last, because a rail may have been lost during the trials.
  if (arguments.json) {
    print_json({{"backend", peer.backend()}, {"route", peer.route()}, {"results", results}});
  } else {
    std::cout << "over " << peer.route() << '\n';
  }
}

}  // namespace towline::cli
