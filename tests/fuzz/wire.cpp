// This fuzzes what a stranger or a token holder can send to a live target, and the parsers of what
// a target sends back. The input's first byte selects the mode.

#include <sys/socket.h>

#include <algorithm>
#include <array>

#include <towline/common/codec.hpp>
#include <towline/storage/memory/pinned_ring.hpp>
#include <towline/transport/backends/libfabric/wire.hpp>
#include <towline/transport/backends/shm/grant_view.hpp>
#include <towline/transport/backends/socket/responder.hpp>
#include <towline/transport/backends/ucx/wire.hpp>
#include <towline/transport/control/message.hpp>
#include <towline/transport/control/shared_buffers.hpp>
#include <towline/transport/group/rank_message.hpp>
#include <towline/transport/target/server.hpp>

#include "fuzz/target.hpp"
#include "simulated/host_device.hpp"
#include "support/patterns.hpp"
#include "support/relay.hpp"

namespace towline::fuzz {
namespace {

enum Mode : char { kFrames, kMessages, kSlices, kFetches, kKeys, kStranger, kStaged, kModes };

constexpr GrantId kReadOnly{1};
constexpr GrantId kWritable{2};
constexpr GrantId kOnDevice{3};
constexpr uint64_t kLastId = 0xfeedfeedfeed;

std::string frame(MessageKind kind, std::string_view body, uint64_t id = 1) {
  return Encoder()
      .put(FrameHeader{kind, static_cast<uint32_t>(body.size()), id})
      .take()
      .append(body);
}

std::string link_request() {
  return Encoder().put(std::string("tcp")).put(uint32_t{0}).put(std::string()).take();
}

std::string open_request(std::string_view name) {
  return Encoder().put(std::string("tcp")).put(name).take();
}

std::string ring_request() {
  return Encoder().put(std::string("tcp")).put(kOnDevice).put(kRingBytes).take();
}

/// A socket pair, of which the fuzzer has one end and the product has the other.
class Line {
 public:
  Line() {
    std::array<int, 2> ends{};
    require(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0, "a socket can be made");
    ours_ = Descriptor(ends[0]);
    theirs_ = Descriptor(ends[1]);
  }

  Descriptor take_theirs() { return std::move(theirs_); }

  void say(std::string_view bytes) const {
    ::send(ours_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }

  /// Waits until the target has dealt with every request so far.
  void catch_up() const {
    say(frame(MessageKind::kAudit, "", kLastId));
    for (FrameHeader header{}; header.id != kLastId;) {
      if (::recv(ours_.get(), &header, sizeof header, MSG_WAITALL) != sizeof header) return;
      std::string body(header.size, '\0');
      if (!body.empty()) ::recv(ours_.get(), body.data(), body.size(), MSG_WAITALL);
    }
  }

  /// Hangs up, and waits until the target has hung up too.
  void hang_up() const {
    ::shutdown(ours_.get(), SHUT_WR);
    for (std::array<char, 4096> sink; ::read(ours_.get(), sink.data(), sink.size()) > 0;) {
    }
  }

 private:
  Descriptor ours_;
  Descriptor theirs_;
};

class Echo final : public Service {
  std::string answer(std::string_view request) override {
    return encode(decode<RankMessage>(request));
  }
};

/// Stands in for another process, and checks what it is asked to fetch.
class Fetcher final : public sockets::DirectCopier {
  Outcome read(const Slice& /*slice*/) override { return Outcome::kUnable; }
  bool target_can_fetch() const override { return true; }
  void stop_fetches() override {}
  void fence() override {}
  void abandon_fetches() override {}

  Outcome fetch(std::span<const iovec> into, std::span<const Region> sources) override {
    uint64_t left = 0;
    for (const iovec& part : into) {
      std::memset(part.iov_base, 1, part.iov_len);
      left += part.iov_len;
    }
    for (const Region& source : sources) {
      require(source.size <= left, "a fetch fits its destination");
      left -= source.size;
    }
    require(left == 0, "a fetch fills its destination");
    return Outcome::kCopied;
  }
};

/// The target under test. Its tensors are on the heap, where a sanitizer sees any access out of
/// bounds.
struct Owner final : TargetLeases {
  Owner() {
    server.expose("ro", read_only, false);
    server.expose("rw", writable, true);
    device.delay = Duration{};
    server.expose("gpu", on_device, false);
    server.add_service("echo", [] { return std::make_unique<Echo>(); });
  }

  std::shared_ptr<const TargetLease> find(GrantId grant) override {
    const bool writes = grant == kWritable;
    return std::make_shared<TargetLease>((writes ? writable : read_only).memory(), writes,
                                         std::any());
  }
  std::pmr::vector<std::shared_ptr<const TargetLease>> all() override { return {}; }

  void admit(Line& line, SessionId session, bool joins) {
    const auto socket = std::make_shared<Descriptor>(line.take_theirs());
    runtime->control().post([=, this] { server.admit({std::move(*socket), session, {}}, joins); });
  }

  void serve(Mode mode, std::string_view input) {
    const SessionId session{++sessions};
    Line control;
    admit(control, session, false);
    control.say(frame(MessageKind::kLink, link_request()) +
                frame(MessageKind::kOpen, open_request("ro")) +
                frame(MessageKind::kOpen, open_request("rw")));
    control.catch_up();
    if (mode == kStaged) {
      for (const std::string& step : {frame(MessageKind::kOpen, open_request("gpu")),
                                      frame(MessageKind::kRing, ring_request())}) {
        control.say(step);
        control.catch_up();
      }
    }
    if (mode == kFrames) {
      control.say(input);
    } else if (mode == kMessages || mode == kStaged) {
      accepts([&] {
        for (Decoder in(input); !in.empty();) {
          const auto kind = static_cast<MessageKind>(in.get<uint8_t>());
          const auto id = in.get<uint8_t>();
          control.say(frame(kind, in.get<std::string_view>(), id));
        }
      });
      control.catch_up();
    } else {
      Line stream;
      admit(stream, session, true);
      stream.say(input);
      stream.hang_up();
    }
    control.hang_up();
    while (accepts([&] { server.notices().take(Duration{}); })) {
    }
  }

  void serve_fetches(std::string_view input) {
    Line stream;
    const auto slot = std::make_shared<std::weak_ptr<sockets::Responder>>();
    const auto responder = std::make_shared<sockets::Responder>(
        lane, stream.take_theirs(),
        TargetEndpointSetup{0,
                            "",
                            {std::shared_ptr<void>(), this},
                            [slot](const Status&) { slot->lock()->close(); },
                            "fuzz"},
        std::make_shared<Fetcher>());
    *slot = responder;
    responder->start();
    stream.say(input);
    stream.hang_up();
  }

  const TensorSet read_only = test::scattered({100, 0, 28}, 1);
  const TensorSet writable = test::scattered({60, 68});
  test::HostDevice& device = test::HostDevice::get();
  const TensorSet on_device = read_only.packed(Location::on(&device));
  const std::shared_ptr<Runtime> runtime =
      std::make_shared<Runtime>(AgentOptions{.backend = "tcp", .token = "fuzz", .streams = 1});
  Server server{runtime};
  sockets::Lane lane{"fetches", false};
  uint64_t sessions = 0;
};

void greet_without_the_token(const std::string& address, std::string_view input) {
  const Descriptor socket = test::connect_loopback(address);
  ::send(socket.get(), input.data(), input.size(), MSG_NOSIGNAL);
  ::shutdown(socket.get(), SHUT_WR);
  std::array<char, sizeof(Greeting) + sizeof(Proof) + 1> heard{};
  ::recv(socket.get(), heard.data(), heard.size(), MSG_WAITALL);
  require(std::ranges::all_of(std::span(heard).subspan(sizeof(Greeting)), std::logical_not{}),
          "a stranger hears a greeting, and at most a blank refusal");
}

void parse_keys(std::string_view input) {
  constexpr uint64_t kSize = 128;
  const auto walk = [](const RemoteKeys& keys) {
    for (uint64_t at = 0; at < kSize; ++at) require(keys.at(at).size > 0, "a window has bytes");
  };
  accepts([&] { walk(RemoteKeys(decode<KeyWindows>(input), kSize)); });
  accepts([&] { walk(ucx::UcxGrantKeys(decode<ucx::UcxKeys>(input), kSize).windows); });
  accepts([&] {
    const libfabric::FabricGrantKeys keys(decode<libfabric::FabricKeys>(input), kSize, 2);
    for (const auto& [port, windows] : keys.windows) walk(windows);
  });
  accepts([&] {
    const shm::GrantView view(decode<shm::ShmKeys>(input), kSize, Descriptor());
    for (uint64_t at = 0; at < kSize; ++at) require(view.at(at).mapped == nullptr, "no file came");
  });
  accepts([&] { SharedBuffers(input, kSize).unmap(); });
  accepts([&] { Address::parse(input).str(); });
  require(!Status::parse(input).ok(), "a refusal is an error");
}

}  // namespace

void exercise(std::string_view input) {
  static auto* const kOwner = new Owner;
  if (input.empty()) return;
  const auto mode = static_cast<Mode>(static_cast<unsigned char>(input[0]) % kModes);
  input.remove_prefix(1);
  if (mode == kKeys) {
    parse_keys(input);
  } else if (mode == kStranger) {
    greet_without_the_token(kOwner->server.address(), input);
  } else if (mode == kFetches) {
    kOwner->serve_fetches(input);
  } else {
    kOwner->serve(mode, input);
  }
  require(test::holds(kOwner->read_only, 1), "a read-only grant keeps its bytes");
  if (mode != kStaged) return;
  require(test::holds(kOwner->on_device, 1), "and one on a device, which has touched nothing else");
}

std::vector<std::string> seeds() {
  using enum MessageKind;
  const std::string call = Encoder()
                               .put(std::string("echo"))
                               .put(encode(RankMessage{RankMessageKind::kDone, "1/", "x"}))
                               .take();
  const std::string audit = Encoder().put(kReadOnly).put(uint64_t{7}).put(Region{90, 20}).take();
  const std::vector<std::pair<MessageKind, std::string>> messages{{kPing, ""},
                                                                  {kOpen, open_request("rw")},
                                                                  {kAudit, audit},
                                                                  {kNotice, "step 7"},
                                                                  {kCall, call},
                                                                  {kRelease, ""},
                                                                  {kFence, link_request()},
                                                                  {kLink, link_request()},
                                                                  {kGoodbye, "bye"}};
  std::string frames{kFrames};
  Encoder listed;
  listed.put(kMessages);
  for (const auto& [kind, body] : messages) {
    frames += frame(kind, body);
    listed.put(static_cast<uint8_t>(kind)).put(uint8_t{2}).put(body);
  }

  const std::string chunk =
      Encoder().put(kOnDevice).put(Direction::kRead).put(Run{4, 64, 10, 3, 30, 10}).take();
  Encoder staged;
  staged.put(kStaged).put(static_cast<uint8_t>(kStage)).put(uint8_t{2}).put(chunk);
  staged.put(static_cast<uint8_t>(kRing)).put(uint8_t{3}).put(ring_request());
  const std::string buffer = Encoder().put(std::string("handle")).put(uint64_t{300}).take();

  using sockets::SliceHeader;
  using sockets::SliceOpcode;
  Encoder slices;
  slices.put(kSlices)
      .put(SliceHeader{kReadOnly, SliceOpcode::kRead, 0, 1, {90, 20}})
      .put(Region{0, 128});
  slices.put(SliceHeader{kWritable, SliceOpcode::kWrite, 0, 0, {56, 8}}).put(uint64_t{1});
  slices.put(SliceHeader{kReadOnly, SliceOpcode::kSplicedRead, 0, 0, {0, 128}});
  slices.put(SliceHeader{kReadOnly, SliceOpcode::kConfirmLease, 0, 0, {}});
  Encoder fetches;
  fetches.put(kFetches)
      .put(SliceHeader{kWritable, SliceOpcode::kFetch, 2, 1, {50, 20}})
      .put(Region{0, 4});
  fetches.put(Region{4096, 14}).put(Region{8192, 10});
  const std::string window = Encoder().put(KeyWindow{4096, 128, 1}).take();
  const std::string file = Encoder().put(Region{4000, 300}).take();
  return {frames,
          listed.take(),
          staged.take(),
          Encoder().put(kKeys).put(buffer).put(uint64_t{0}).put(Region{8, 128}).take(),
          slices.take(),
          fetches.take(),
          char{kStranger} + Encoder().put(Greeting::fresh()).put(Proof{}).take() + frames,
          char{kKeys} + window,
          Encoder().put(kKeys).put(window).put(file).put(std::string()).take(),
          char{kKeys} + std::string("[fe80::1%eth0]:7700")};
}

}  // namespace towline::fuzz
