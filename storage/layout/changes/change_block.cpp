#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include <towline/common/error.hpp>
#include <towline/storage/layout/changes/change_block.hpp>

namespace towline {
namespace {

// Most of an optimiser's changes are one unit in the last place, so a difference's code has these
// three kinds folded into its gap.
constexpr uint64_t kPlusOne = 0;
constexpr uint64_t kMinusOne = 1;
constexpr uint64_t kOtherDifference = 2;
constexpr uint64_t kKinds = 3;
constexpr size_t kLongestNumber = 10;

/// Writes seven bits in each byte, lowest first. It may write one byte past the number's end.
char* put_number(char* out, uint64_t number) {
  for (; number >= 1U << 14U; number >>= 7U) *out++ = static_cast<char>(number | 0x80U);
  // Numbers of one byte and of two are about equally common, so a branch would be mispredicted.
  const uint64_t is_long = number >= 0x80 ? 1 : 0;
  out[0] = static_cast<char>((number & 0x7fU) | is_long << 7U);
  out[1] = static_cast<char>(number >> 7U);
  return out + 1 + is_long;
}

[[noreturn]] void throw_damaged_changes() { throw FormatError("a list of changes is damaged"); }

class CodeReader {
 public:
  explicit CodeReader(std::string_view codes)
      : next_(reinterpret_cast<const uint8_t*>(codes.data())), end_(next_ + codes.size()) {}

  bool done() const { return next_ == end_; }

  uint64_t number() {
    if (end_ - next_ >= 2 && (next_[0] & next_[1] & 0x80U) == 0) {
      const uint64_t is_long = next_[0] >> 7U;
      const uint64_t found = (next_[0] & 0x7fU) | (next_[1] * is_long) << 7U;
      next_ += 1 + is_long;
      return found;
    }
    uint64_t found = 0;
    for (unsigned shift = 0; shift < 64 && !done(); shift += 7) {
      const uint64_t byte = *next_++;
      found |= (byte & 0x7fU) << shift;
      if (byte < 0x80) return found;
    }
    throw_damaged_changes();
  }

  uint64_t bits(uint8_t width) {
    if (end_ - next_ < width) throw_damaged_changes();
    uint64_t found = 0;
    std::memcpy(&found, next_, width);
    next_ += width;
    return found;
  }

 private:
  const uint8_t* next_;
  const uint8_t* end_;
};

/// Encodes the first block's worth of `changes`, and returns it.
ChangeBlock encode_block(std::span<const Change> changes, uint8_t width, ChangeValues values) {
  // A block is kept small enough for its changes to stay in the cache while they are applied.
  constexpr size_t kMostInBlock = 32'768;
  constexpr size_t kBatch = 256;
  const int shift = std::countr_zero(width);
  const unsigned unused_bits = 64 - 8 * width;
  ChangeBlock block{{changes[0].offset, 0}, width, values};
  uint64_t end = block.region.start;
  std::array<char, kBatch * 2 * kLongestNumber + 8> codes;
  char* out = codes.data();
  for (const auto& [offset, value] : changes.first(std::min(changes.size(), kMostInBlock))) {
    if (offset < end || ((offset - end) & (width - 1U)) != 0 || (offset - end) >> 60U != 0) break;
    const uint64_t gap = (offset - end) >> shift;
    end = offset + width;
    if (values == ChangeValues::kNewBits) {
      out = put_number(out, gap);
      std::memcpy(out, &value, sizeof value);
      out += width;
    } else {
      // NOLINTNEXTLINE(*-signed-bitwise): this extends the sign of the element's top bit.
      const int64_t difference = static_cast<int64_t>(value << unused_bits) >> unused_bits;
      const uint64_t is_negative = difference < 0 ? 1 : 0;
      const uint64_t folded = static_cast<uint64_t>(difference) << 1U ^ (0 - is_negative);
      if (folded - 1 < 2) {
        out = put_number(out, gap * kKinds + (is_negative != 0 ? kMinusOne : kPlusOne));
      } else {
        out = put_number(put_number(out, gap * kKinds + kOtherDifference), folded);
      }
    }
    if (++block.count % kBatch == 0)
      block.codes.append(codes.data(), std::exchange(out, codes.data()));
  }
  block.codes.append(codes.data(), out);
  block.region.size = end - block.region.start;
  return block;
}

}  // namespace

void encode_changes(std::span<const Change> changes, uint8_t width, ChangeValues values,
                    std::vector<ChangeBlock>& blocks) {
  while (!changes.empty()) {
    changes = changes.subspan(blocks.emplace_back(encode_block(changes, width, values)).count);
  }
}

void decode_changes(const ChangeBlock& block, uint64_t size, std::vector<Change>& changes) {
  const auto& [region, width, values, count, codes] = block;
  if (!std::has_single_bit(width) || width > 8 || values > ChangeValues::kNewBits ||
      count > codes.size() || region.start > size || region.size > size - region.start) {
    throw_damaged_changes();
  }
  changes.resize(count);
  const int shift = std::countr_zero(width);
  const uint64_t elements = region.size >> shift;
  CodeReader in(codes);
  uint64_t next = 0;
  for (Change& change : changes) {
    uint64_t gap = in.number();
    if (values == ChangeValues::kNewBits) {
      change.value = in.bits(width);
    } else {
      const uint64_t kind = gap % kKinds;
      gap /= kKinds;
      change.value = 1 - 2 * kind;
      if (kind == kOtherDifference) {
        const uint64_t folded = in.number();
        change.value = folded >> 1U ^ (0 - (folded & 1U));
      }
    }
    if (gap >= elements - next) throw_damaged_changes();
    change.offset = region.start + ((next + gap) << shift);
    next += gap + 1;
  }
  if (!in.done()) throw_damaged_changes();
}

bool move_changes(std::span<const Change> changes, uint8_t width, std::span<const Run> runs,
                  std::vector<Change>& moved, std::vector<uint64_t>* sources) {
  constexpr uint64_t kMostVisitsOfAChange = 32;
  uint64_t visits_left = kMostVisitsOfAChange * changes.size() + 65'536;
  const auto element_end = [width](const Change& change) { return change.offset + width; };
  for (const Run& run : runs) {
    const Region range = source_range(run);
    const auto first = std::ranges::upper_bound(changes, range.start, {}, element_end);
    const auto last =
        std::ranges::lower_bound(first, changes.end(), range.end(), {}, &Change::offset);
    if (first == last) continue;
    // Pieces that overlap at the source would each need their own copy of a change.
    const uint64_t stride = run.count == 1 ? run.size : run.source_stride;
    if (stride < run.size || std::cmp_greater(last - first, visits_left)) return false;
    visits_left -= last - first;
    uint64_t piece = 0;
    for (const auto& [offset, value] : std::span(first, last)) {
      if (offset < run.source) return false;
      uint64_t within = offset - run.source - piece * stride;
      if (within >= stride) {
        piece += within / stride;
        within %= stride;
      }
      if (within + width <= run.size) {
        moved.push_back({run.destination + piece * run.destination_stride + within, value});
        if (sources != nullptr) sources->push_back(offset);
      } else if (within < run.size || within + width > stride) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace towline
