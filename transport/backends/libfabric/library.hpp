#pragma once

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <array>
#include <memory>

#include <towline/common/shared_library.hpp>

namespace towline::libfabric {

/// The functions that libfabric exports. Its other calls are inline, and go through the objects
/// that these return. The library is loaded at run time, so that one build also starts on a machine
/// without it. The backend `libfabric` uses this table from any thread.
struct FabricLibrary {
  SharedLibrary library{"libfabric.so.1", "libfabric 1.17"};
  TOWLINE_FUNCTION(version, fi_version);
  TOWLINE_FUNCTION(getinfo, fi_getinfo);
  TOWLINE_FUNCTION(dupinfo, fi_dupinfo);
  TOWLINE_FUNCTION(freeinfo, fi_freeinfo);
  TOWLINE_FUNCTION(fabric, fi_fabric);
  TOWLINE_FUNCTION(strerror, fi_strerror);
};

/// Loads the library on first use. Throws NotFoundError if it is not installed.
const FabricLibrary& ofi();

/// Returns the installed release, such as "1.17".
std::string installed_release();

// A build against the headers of 1.17 must still make full use of a newer library, since EFA needs
// interface 1.18 for the device's own RDMA and 1.20 for dma-buf. So the backend asks for up
// to 1.20, and declares here the little that it uses of those releases.
inline constexpr uint32_t kOldestInterface = FI_VERSION(1, 17);
inline constexpr uint32_t kNewestInterface = FI_VERSION(1, 20);
/// `FI_MR_DMABUF`
inline constexpr uint64_t kDmaBufFlag = uint64_t{1} << 40U;

/// Without this variable, release 1.17 has no provider for sockets that the backend can use.
inline constexpr const char* kPassThrough = "FI_OFI_RXM_ENABLE_PASSTHRU";

/// `fi_mr_dmabuf`
struct DmaBufRange {
  int file;
  uint64_t offset;
  size_t size;
  void* base;
};

/// A zeroed structure, with room after it for the fields that later releases have added.
template <class T>
struct WithLaterFields {
  T fields{};
  std::array<uint64_t, 8> later{};
};

struct FabricDeleter {
  void operator()(fi_info* info) const { ofi().freeinfo(info); }
  template <class Object>
  void operator()(Object* object) const {
    fi_close(&object->fid);
  }
};

/// Owns one libfabric object.
template <class T>
using FabricHandle = std::unique_ptr<T, FabricDeleter>;

}  // namespace towline::libfabric
