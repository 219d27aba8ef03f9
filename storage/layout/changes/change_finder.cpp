#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>

#include <towline/common/units.hpp>
#include <towline/storage/layout/changes/change_finder.hpp>

namespace towline {
namespace {

constexpr uint64_t kComparedLine = 64;
constexpr uint64_t kComparedBlock = 4 * kKiB;

/// Returns a bit for each byte that differs, of at most 64.
uint64_t differing_bytes(const std::byte* now, const std::byte* before, uint64_t size) {
  uint64_t mask = 0;
  for (uint64_t byte = 0; byte < size; ++byte) mask |= uint64_t{now[byte] != before[byte]} << byte;
  return mask;
}

uint64_t differing_in_line(const std::byte* now, const std::byte* before) {
#ifdef __SSE2__
  // NOLINTBEGIN(portability-simd-intrinsics)
  const auto equal = [&](unsigned at) {
    const __m128i one = _mm_loadu_si128(reinterpret_cast<const __m128i*>(now + at));
    const __m128i other = _mm_loadu_si128(reinterpret_cast<const __m128i*>(before + at));
    return static_cast<uint64_t>(_mm_movemask_epi8(_mm_cmpeq_epi8(one, other))) << at;
  };
  // NOLINTEND(portability-simd-intrinsics)
  return ~(equal(0) | equal(16) | equal(32) | equal(48));
#else
  return std::memcmp(now, before, kComparedLine) == 0 ? 0
                                                      : differing_bytes(now, before, kComparedLine);
#endif
}

/// Lists the changes of one block, and returns the end of the list. The lines that differ are first
/// gathered with no branch, since whether one does cannot be predicted.
template <class Element, bool kUpdates>
Change* compare_block(const std::byte* now, std::byte* before, uint64_t start, uint64_t end,
                      Change* found) {
  std::array<uint64_t, kComparedBlock / kComparedLine + 1> masks;
  std::array<uint64_t, kComparedBlock / kComparedLine + 1> lines;
  size_t count = 0;
  uint64_t at = start;
  for (; at + kComparedLine <= end; at += kComparedLine) {
    // The next block is fetched while this one's changes are listed.
    __builtin_prefetch(now + at + kComparedBlock);
    __builtin_prefetch(before + at + kComparedBlock);
    masks[count] = differing_in_line(now + at, before + at);
    lines[count] = at;
    count += masks[count] != 0 ? 1 : 0;
  }
  masks[count] = differing_bytes(now + at, before + at, end - at);
  lines[count] = at;
  count += masks[count] != 0 ? 1 : 0;

  constexpr uint64_t kOneElement = (uint64_t{1} << sizeof(Element)) - 1;
  for (size_t index = 0; index < count;) {
    const uint64_t in_line = std::countr_zero(masks[index]) & ~(sizeof(Element) - 1);
    const uint64_t offset = lines[index] + in_line;
    Element bits;
    Element old_bits;
    std::memcpy(&bits, now + offset, sizeof bits);
    std::memcpy(&old_bits, before + offset, sizeof bits);
    if constexpr (kUpdates) std::memcpy(before + offset, &bits, sizeof bits);
    *found++ = {offset, uint64_t{bits} - old_bits};
    masks[index] &= ~(kOneElement << in_line);
    index += masks[index] == 0 ? 1 : 0;
  }
  return found;
}

/// Returns true if a sample shows that nearly every element differs. Listing them until there were
/// too many would take longer than sending the bytes.
bool is_rewritten(const std::byte* now, const std::byte* before, uint64_t size, uint8_t width) {
  constexpr uint64_t kSamples = 64;
  if (size < kSamples * kComparedBlock) return false;
  // An odd step does not stay in one column of a matrix.
  const uint64_t step = ((size / width / kSamples - 1) | 1U) * width;
  uint64_t differing = 0;
  for (uint64_t at = 0; at < kSamples * step; at += step) {
    differing += std::memcmp(now + at, before + at, width) != 0 ? 1 : 0;
  }
  return differing > kSamples * 7 / 8;
}

template <bool kUpdates>
std::optional<std::span<Change>> compare_on_host(const std::byte* now, std::byte* before,
                                                 uint64_t size, uint8_t width, uint64_t most,
                                                 std::vector<Change>& found) {
  const auto compare = width == 1   ? compare_block<uint8_t, kUpdates>
                       : width == 2 ? compare_block<uint16_t, kUpdates>
                       : width == 4 ? compare_block<uint32_t, kUpdates>
                                    : compare_block<uint64_t, kUpdates>;
  if (most < size / width / 2 && is_rewritten(now, before, size, width)) {
    if constexpr (kUpdates) std::memcpy(before, now, size);
    return std::nullopt;
  }
  size_t count = 0;
  for (uint64_t start = 0; start < size; start += kComparedBlock) {
    if (found.size() < count + kComparedBlock) found.resize(2 * (count + kComparedBlock));
    const uint64_t end = std::min(size, start + kComparedBlock);
    count = compare(now, before, start, end, found.data() + count) - found.data();
    if (count <= most) continue;
    if constexpr (kUpdates) std::memcpy(before + end, now + end, size - end);
    return std::nullopt;
  }
  return std::span(found).first(count);
}

}  // namespace

std::optional<std::span<Change>> ChangeFinder::compare(std::span<const std::byte> now,
                                                       std::span<const std::byte> before,
                                                       uint8_t width, uint64_t most) {
  // NOLINTNEXTLINE(*-const-cast): nothing is written without `kUpdates`.
  return compare_on_host<false>(now.data(), const_cast<std::byte*>(before.data()), now.size(),
                                width, most, found_);
}

std::optional<std::span<Change>> ChangeFinder::update(const Span& now, const Span& before,
                                                      uint8_t width, uint64_t most) {
  if (now.owner->device() != nullptr) return update_on_device(now, before, width, most);
  return compare_on_host<true>(now.data, before.data, now.size, width, most, found_);
}

std::byte* ChangeFinder::pinned(std::shared_ptr<Allocation>& buffer, uint64_t size,
                                Device& device) {
  if (!buffer || buffer->size() < size) {
    buffer = Allocation::create(std::bit_ceil(std::max(size, 64 * kKiB)), Location::pinned(device));
  }
  return buffer->data();
}

std::optional<std::span<Change>> ChangeFinder::update_on_device(const Span& now, const Span& before,
                                                                uint8_t width, uint64_t most) {
  Device& device = *now.owner->device();
  std::shared_ptr<Stream>& stream = streams_[&device];
  if (!stream) stream = device.make_stream();
  // Whatever fails, no kernel may be left using the memory.
  const std::shared_ptr<void> drained(nullptr, [&](void* /*nothing*/) { stream->drain(); });
  const uint64_t count =
      align_up(now.size, ComparedArrays::kTileBytes) / ComparedArrays::kTileBytes;
  const std::span tiles(
      reinterpret_cast<uint32_t*>(pinned(pinned_tiles_, (count + 1) * sizeof(uint32_t), device)),
      count + 1);
  ComparedArrays arrays{
      now.region().start, before.region().start, now.size, width, pinned_tiles_->region().start, 0};
  stream->compare(arrays);
  stream->mark()->wait();
  const uint64_t total = std::accumulate(tiles.begin(), tiles.end() - 1, uint64_t{0});
  if (total > std::min<uint64_t>(most, UINT32_MAX)) {
    stream->copy(std::array{Run{arrays.now, arrays.before, now.size}});
    stream->mark()->wait();
    return std::nullopt;
  }
  if (total == 0) return std::span<Change>();
  std::exclusive_scan(tiles.begin(), tiles.end(), tiles.begin(), 0U);
  const std::span found(
      reinterpret_cast<Change*>(pinned(pinned_found_, total * sizeof(Change), device)), total);
  arrays.found = pinned_found_->region().start;
  stream->compare(arrays);
  stream->mark()->wait();
  return found;
}

}  // namespace towline
