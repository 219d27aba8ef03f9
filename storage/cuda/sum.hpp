#pragma once

#include <towline/storage/cuda/scatter.hpp>

// This header has the checksum kernel's arithmetic. kernels.cu runs it on the GPU, and it also
// compiles for the host, so that it can be tested without one.

namespace towline::cuda {

/// Mixes a word with its place. At a given place no two words give the same result, so a change to
/// one word changes the sum.
TOWLINE_ANYWHERE uint64_t scramble(uint64_t word, uint64_t place) {
  word += (place + 1) * 0x9e37'79b9'7f4a'7c15U;
  word = (word ^ (word >> 32U)) * 0xd6e8'feb8'6659'fd93U;
  return word ^ (word >> 32U);
}

/// Returns one thread's share of the sum. The bytes before and after the aligned words are taken
/// one at a time.
TOWLINE_ANYWHERE uint64_t sum_share(const unsigned char* bytes, uint64_t size, unsigned thread,
                                    unsigned threads) {
  constexpr uint64_t kWord = sizeof(WidestWord);
  const uint64_t to_boundary = (kWord - reinterpret_cast<uintptr_t>(bytes) % kWord) % kWord;
  const uint64_t start = to_boundary < size ? to_boundary : size;
  const uint64_t end = size - (size - start) % kWord;
  uint64_t sum = 0;
  for (uint64_t at = start + thread * kWord; at < end; at += threads * kWord) {
    const WidestWord word = *reinterpret_cast<const WidestWord*>(bytes + at);
    sum += scramble(word.low, at) + scramble(word.high, at + 1);
  }
  for (uint64_t at = thread; at < start; at += threads) sum += scramble(bytes[at], at);
  for (uint64_t at = end + thread; at < size; at += threads) sum += scramble(bytes[at], at);
  return sum;
}

}  // namespace towline::cuda
