#include <towline/storage/layout/ring_pipeline.hpp>
#include <towline/storage/memory/pinned_ring.hpp>

#include "support/expect.hpp"

namespace towline::test {
namespace {

/// A mark that adds its name to a log whenever it is waited for.
class LoggedMark final : public Mark {
 public:
  LoggedMark(std::string name, std::string& log) : name_(std::move(name)), log_(log) {}

  bool reached() const override { return false; }
  void wait() const override { log_ += text("wait-", name_, ' '); }
  const void* order() const override { return this; }

 private:
  std::string name_;
  std::string& log_;
};

class RingPipeline : public ::testing::Test {
 protected:
  /// Logs the stages of each chunk. One of the two stages leaves work running on a device.
  void run(int chunks, bool device_fills, int failing_chunk = -1) {
    const auto stage = [&](const std::string& name, bool on_device) {
      log_ += name + ' ';
      return on_device ? Marks{std::make_shared<LoggedMark>(name, log_)} : Marks();
    };
    int filled = 0;
    const auto fill = [&](Region slot) -> std::optional<FilledSlot> {
      if (filled == chunks) return std::nullopt;
      if (filled == failing_chunk) throw FormatError("the source broke");
      EXPECT_EQ(slot, (Region{filled * kChunkBytes % kRingBytes, kChunkBytes}));
      Plan scatter;
      scatter.add({slot.start, static_cast<uint64_t>(filled), 1});
      return FilledSlot{scatter, stage(text("fill", filled++), device_fills)};
    };
    const auto drain = [&](const Plan& scatter) {
      return stage(text("drain", scatter.runs()[0].destination), !device_fills);
    };
    run_ring_pipeline(fill, drain);
  }

  std::string log_;
};

TEST_F(RingPipeline, ADeviceFillsOneChunkAheadOfTheHost) {
  run(3, true);
  EXPECT_EQ(log_, "fill0 fill1 wait-fill0 drain0 fill2 wait-fill1 drain1 wait-fill2 drain2 ");
}

TEST_F(RingPipeline, TheHostWaitsForADrainOnlyToReuseItsSlot) {
  run(6, false);
  EXPECT_EQ(log_,
            "fill0 drain0 fill1 drain1 fill2 drain2 fill3 drain3 fill4 drain4 wait-drain0 fill5 "
            "drain5 wait-drain1 wait-drain5 wait-drain1 wait-drain2 wait-drain3 wait-drain4 ");
}

TEST_F(RingPipeline, AFailureWaitsForTheWorkThatIsRunning) {
  EXPECT_ERROR(run(6, false, 2), FormatError, "the source broke");
  EXPECT_EQ(log_, "fill0 drain0 fill1 drain1 wait-drain0 wait-drain1 ");
}

}  // namespace
}  // namespace towline::test
