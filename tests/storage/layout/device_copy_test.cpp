// These tests check copies between every kind of memory against the host's own, and the kernel's
// arithmetic.

#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>
#include <filesystem>
#include <fstream>

#include <towline/common/codec.hpp>
#include <towline/common/system.hpp>
#include <towline/storage/cuda/scatter.hpp>
#include <towline/storage/layout/checkpoint.hpp>
#include <towline/storage/layout/chunk.hpp>
#include <towline/storage/layout/copy.hpp>
#include <towline/storage/layout/planner.hpp>
#include <towline/storage/layout/safetensors.hpp>
#include <towline/storage/memory/pinned_ring.hpp>

#include "support/device_test.hpp"
#include "support/dice.hpp"

namespace towline::test {
namespace {

using Bytes = std::vector<std::byte>;

class RandomRuns : public Dice {
 protected:
  /// Draws runs of every alignment that read anywhere in `size` bytes, and write no byte twice.
  std::vector<towline::Run> draw_runs(uint64_t size, int64_t largest_piece) {
    std::vector<towline::Run> runs;
    for (uint64_t at = 0;;) {
      const uint64_t unit = uint64_t{1} << below(6);
      towline::Run run{0, align_up(at, unit), unit * (1 + below(largest_piece / unit))};
      run.count = below(3) == 0 ? 1 : 1 + below(40);
      run.source_stride = below(4) == 0 ? 0 : run.size + unit * below(3);
      run.destination_stride = run.size + unit * below(3);
      at = run.destination + run.count * run.destination_stride;
      const uint64_t reach = run.count * run.source_stride + run.size;
      if (at > size || reach >= size) return runs;
      run.source = align_down(below(size - reach), unit);
      runs.push_back(run);
    }
  }

  Bytes draw_bytes(uint64_t size) {
    Bytes bytes(size);
    for (uint64_t at = 0; at + 8 <= size; at += 8) {
      const uint64_t word = random_();
      std::memcpy(&bytes[at], &word, sizeof word);
    }
    return bytes;
  }

  static Bytes copied_plainly(std::span<const towline::Run> runs, const Bytes& from, Bytes to) {
    for (const towline::Run& run : runs) {
      for (uint64_t index = 0; index < run.count; ++index) {
        std::memcpy(&to[run.destination + index * run.destination_stride],
                    &from[run.source + index * run.source_stride], run.size);
      }
    }
    return to;
  }
};

class Kernel : public ::testing::Test, public RandomRuns {};

TEST_F(Kernel, ItsThreadsCopyEveryRunAndNothingElse) {
  for (const unsigned threads : {1, 32, 256}) {
    for (const int64_t largest : {32, 700, 40'000}) {
      const Bytes from = draw_bytes(largest * 200);
      Bytes to = draw_bytes(from.size());
      const std::vector<towline::Run> runs = draw_runs(from.size(), largest);
      const Bytes expected = copied_plainly(runs, from, to);
      std::vector<cuda::TiledRun> table;
      uint64_t tiles = 0;
      for (towline::Run run : runs) {
        run.source += reinterpret_cast<uintptr_t>(from.data());
        run.destination += reinterpret_cast<uintptr_t>(to.data());
        table.push_back({run, tiles});
        tiles += cuda::tile_count(run);
      }
      ASSERT_GT(table.size(), 3);
      for (const int64_t tile : shuffled(tiles)) {
        for (unsigned thread = 0; thread < threads; ++thread) {
          cuda::copy_tile(table.data(), table.size(), tile, thread, threads);
        }
      }
      ASSERT_TRUE(to == expected) << threads << " threads, pieces up to " << largest;
    }
  }
}

TEST_F(Kernel, ItsOffsetsPass32Bits) {
  void* mapped = ::mmap(nullptr, 9 * kGiB, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(mapped, MAP_FAILED);
  const auto sparse = std::make_shared<Allocation>(
      mapped, 9 * kGiB,
      std::shared_ptr<void>(mapped, [](void* start) { ::munmap(start, 9 * kGiB); }));
  constexpr uint64_t kPiece = 3 * kGiB;
  const uint64_t start = sparse->region().start;
  // Every piece is the same source, and the tile is the last of 6 GiB.
  const cuda::TiledRun row{{start, start + kPiece, kPiece, 2, 0, kPiece}, uint64_t{1} << 33U};
  sparse->data()[kPiece - 1] = std::byte{7};
  cuda::copy_tile(&row, 1, row.first_tile + cuda::tile_count(row.run) - 1, 0, 1);
  EXPECT_EQ(sparse->data()[9 * kGiB - 1], std::byte{7});
}

class Chunks : public ::testing::Test, public RandomRuns {};

TEST_F(Chunks, InSlotsOfAnySizeTheyAddUpToThePlan) {
  const Bytes from = draw_bytes(300'000);
  const std::vector<towline::Run> runs = draw_runs(from.size(), 700);
  Plan plan;
  for (const towline::Run& run : runs) plan.add(run);
  for (const uint64_t size : {97, 4096, 1'000'000}) {
    Bytes to(from.size());
    uint64_t total = 0;
    for (Plan::Cursor cursor(plan); !cursor.done();) {
      const Chunk chunk(cursor, {64, size});
      ASSERT_TRUE((Region{64, size}.contains(chunk.bytes)));
      total += chunk.bytes.size;
      const Bytes slot = copied_plainly(chunk.gather.runs(), from, Bytes(64 + size));
      to = copied_plainly(chunk.scatter.runs(), slot, std::move(to));
    }
    EXPECT_EQ(total, plan.nbytes());
    EXPECT_TRUE(to == copied_plainly(runs, from, Bytes(from.size())));
  }
}

class DeviceCopies : public DeviceTest, public RandomRuns {
 protected:
  /// Returns memory made of spans of odd sizes, which come from these locations in turn.
  static Memory spread(uint64_t size, const std::vector<Location>& places) {
    std::vector<Span> spans;
    for (uint64_t at = 0; at < size; at += spans.back().size) {
      const uint64_t length = std::min(size - at, size / (2 * places.size() - 1) + 3);
      const auto made = Allocation::create(length, places[spans.size() % places.size()]);
      spans.push_back({made->data(), length, made});
    }
    return Memory(std::move(spans));
  }

  /// Copies between `memory` and `bytes`, using only a stream's plainest copy.
  static void exchange(const Memory& memory, Bytes& bytes, bool into_memory) {
    uint64_t at = 0;
    for (const Span& span : memory.spans()) {
      const auto pinned = Allocation::create(span.size, Location::pinned(*test_device()));
      const auto stream = test_device()->make_stream();
      const auto move = [&](std::byte* to, const std::byte* from) {
        if (span.owner->device() == nullptr) return void(std::memcpy(to, from, span.size));
        stream->copy(std::array{towline::Run{reinterpret_cast<uintptr_t>(from),
                                             reinterpret_cast<uintptr_t>(to), span.size}});
        stream->mark()->wait();
      };
      if (into_memory) std::memcpy(pinned->data(), &bytes[at], span.size);
      into_memory ? move(span.data, pinned->data()) : move(pinned->data(), span.data);
      if (!into_memory) std::memcpy(&bytes[at], pinned->data(), span.size);
      at += span.size;
    }
  }

  void check_copy(uint64_t size, int64_t largest_piece, const std::vector<Location>& sources,
                  const std::vector<Location>& destinations) {
    Bytes from = draw_bytes(size);
    Bytes to = draw_bytes(size);
    const Memory source = spread(size, sources);
    const Memory destination = spread(size, destinations);
    exchange(source, from, true);
    exchange(destination, to, true);
    const std::vector<towline::Run> runs = draw_runs(size, largest_piece);
    Plan plan;
    for (const towline::Run& run : runs) plan.add(run);
    const Bytes expected = copied_plainly(runs, from, to);
    EXPECT_TRUE(copy_now(plan, source, destination));
    exchange(destination, to, false);
    EXPECT_TRUE(to == expected);
  }
};

TEST_P(DeviceCopies, NewMemoryIsZeroedAndOfItsExactSize) {
  Device& device = *test_device();
  for (const Location where :
       {Location::on(&device), Location::scratch(&device), Location::pinned(device)}) {
    const TensorSet made = TensorSet::allocate(shaped({3 * kMiB + 1}).shared_layout(), where);
    EXPECT_EQ(made.memory().size(), 3 * kMiB + 1);
    EXPECT_TRUE(holds(made, 0));
    EXPECT_EQ(device.reaches(made.memory().spans()[0].region()), !made.memory().on_device());
  }
  EXPECT_FALSE(device.reaches(Allocation::create(4096)->region()));
  EXPECT_ERROR(shaped({8}).bytes("t0"), InvalidArgumentError, "'t0' is on " + device.name());
  EXPECT_ERROR(shaped({int64_t{1} << 50U}), ResourceError, "out of memory");
}

TEST_P(DeviceCopies, StridedRunsBetweenEveryKindOfMemory) {
  const Location pinned = Location::pinned(*test_device());
  std::vector<std::vector<Location>> kinds{
      {{}}, {pinned}, {test_location()}, {test_location(), {}, pinned}};
  if (GetParam() == "simulated")
    kinds.push_back({Location::on(&HostDevice::get(1)), test_location()});
  for (const auto& sources : kinds) {
    for (const auto& destinations : kinds) check_copy(200'000, 300, sources, destinations);
  }
}

TEST_P(DeviceCopies, MoreThanTheRingHoldsBothWays) {
  check_copy(2 * kRingBytes, 50'000, {{}}, {test_location()});
  check_copy(2 * kRingBytes, 50'000, {test_location()}, {{}});
}

TEST_P(DeviceCopies, LargePiecesWithGapsBetweenThem) {
  const TensorSet wide = shaped({3, 2 * kMiB}, 1);
  const View left = wide.layout().entries()[0].view.slice({0, 0}, {3, kMiB + 7});
  const auto layout = std::make_shared<Layout>(std::vector<Layout::Entry>{{"t0", left}});
  const TensorSet by_device =
      TensorSet(layout, wide.memory()).packed(Location::pinned(*test_device()));
  const TensorSet by_host = TensorSet(layout, on_host(wide).memory()).packed();
  EXPECT_TRUE(std::ranges::equal(by_device.bytes("t0"), by_host.bytes("t0")));
}

TEST_P(DeviceCopies, CheckpointsAreSavedFromAndLoadedOntoIt) {
  const std::filesystem::path path = text(::testing::TempDir(), ::getpid(), ".safetensors");
  save_safetensors(scattered({kRingBytes + 5, 0, 77}, 1), path);
  EXPECT_TRUE(holds(load_safetensors(path), 1));
  const TensorSet loaded = load_safetensors(path, test_location());
  EXPECT_EQ(loaded.memory().sole_device(), test_device());
  EXPECT_TRUE(holds(loaded, 1));
  std::filesystem::remove(path);
}

TEST_P(DeviceCopies, ACheckpointCarriesOutAnyPlanIntoAnyMemory) {
  const std::filesystem::path path = text(::testing::TempDir(), ::getpid(), ".safetensors");
  constexpr uint64_t kSize = kRingBytes + kChunkBytes;
  save_safetensors(shaped({kSize}, 1), path);
  const Checkpoint checkpoint(path);
  const TensorSet whole = load_safetensors(path);
  std::filesystem::remove(path);
  const Bytes from(whole.bytes("t0").begin(), whole.bytes("t0").end());
  for (const auto& places :
       {std::vector{test_location()}, {Location(), test_location()}, {Location(), Location()}}) {
    const std::vector<towline::Run> runs = draw_runs(kSize, 40'000);
    Plan plan;
    for (const towline::Run& run : runs) plan.add(run);
    const Memory into = spread(kSize, places);
    checkpoint.read(plan, into);
    Bytes landed;
    read_on_host(into, std::array{Region{0, kSize}}, [&](std::span<const std::byte> part) {
      landed.insert(landed.end(), part.begin(), part.end());
    });
    EXPECT_TRUE(landed == copied_plainly(runs, from, Bytes(kSize)));
  }
}

TEST_P(DeviceCopies, ALongCopyIsSharedAmongThreads) {
  const TensorSet source = on_host(packed({66 * kMiB + 3, 5, 2 * kMiB}, 1));
  const std::filesystem::path path = text(::testing::TempDir(), ::getpid(), ".safetensors");
  save_safetensors(source, path);
  const TensorSet loaded = load_safetensors(path, test_location());
  std::filesystem::remove(path);
  for (const TensorSet& copy : {source.packed(test_location()).packed(), loaded.packed()}) {
    for (const char* name : {"t0", "t1", "t2"}) {
      EXPECT_EQ(std::memcmp(copy.bytes(name).data(), source.bytes(name).data(),
                            source.bytes(name).size()),
                0);
    }
  }
}

TEST_P(DeviceCopies, ACheckpointThatIsLargerThanMemoryIsReadPastThePageCache) {
  constexpr int64_t kSize = 9 * kMiB + 5;
  const uint64_t end = kSize + memory_limit();
  const std::string header =
      text(R"({"t0":{"dtype":"U8","shape":[)", kSize, R"(],"data_offsets":[0,)", kSize,
           R"(]},"hole":{"dtype":"U8","shape":[)", end - kSize, R"(],"data_offsets":[)", kSize, ',',
           end, "]}}");
  const std::filesystem::path path = text(::testing::TempDir(), ::getpid(), ".safetensors");
  const TensorSet values = on_host(shaped({kSize}, 1));
  (std::ofstream(path) << encode(header))
      .write(reinterpret_cast<char*>(values.bytes("t0").data()), kSize);
  std::filesystem::resize_file(path, 8 + header.size() + end);
  const Checkpoint checkpoint(path);
  const Descriptor file(::open(path.c_str(), O_RDONLY));
  std::filesystem::remove(path);
  const auto is_cached = [&] {
    void* page = ::mmap(nullptr, 1, PROT_READ, MAP_SHARED, file.get(), 2 * kMiB);
    unsigned char flags = 0;
    EXPECT_EQ(::mincore(page, 1, &flags), 0);
    ::munmap(page, 1);
    return (flags & 1U) != 0;
  };
  ::fsync(file.get());
  ::posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
  if (is_cached()) GTEST_SKIP() << "this file system keeps its files in memory";
  const TensorSet loaded = shaped({kSize});
  checkpoint.read(plan_copy(checkpoint.layout(), loaded.layout()), loaded.memory());
  EXPECT_TRUE(holds(loaded, 1));
  EXPECT_FALSE(is_cached());
}

ON_EVERY_DEVICE(DeviceCopies);

}  // namespace
}  // namespace towline::test
