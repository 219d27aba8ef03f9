#define XXH_INLINE_ALL
#include <xxhash.h>

#include <towline/storage/memory/checksum.hpp>

namespace towline {

struct Checksum::HashState {
  XXH3_state_t hash;
};

Checksum::Checksum() : state_(std::make_unique<HashState>()) { XXH3_64bits_reset(&state_->hash); }

Checksum::~Checksum() = default;

void Checksum::add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(&state_->hash, bytes.data(), bytes.size());
}

uint64_t Checksum::value() const { return XXH3_64bits_digest(&state_->hash); }

}  // namespace towline
