#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace towline::test::fabric {

/// The contents of a file that stands in for a dma-buf. A HostDevice writes one for each export,
/// and the fabric reads it in `ibv_reg_dmabuf_mr`. Both run on the thread that registers.
struct DmaBuf {
  /// A NIC finds the GPU's memory here.
  std::byte* bytes = nullptr;
  uint64_t size = 0;
  std::array<char, 16> bus_id{};
};

}  // namespace towline::test::fabric
