#pragma once

#include <towline/common/codec.hpp>
#include <towline/transport/backend/remote_keys.hpp>
#include <towline/transport/backends/ucx/context.hpp>

namespace towline::ucx {

/// A grant's windows, then the packed key of each registered part. A window's key is an index into
/// those.
struct GrantKeys {
  static ExportedKeys export_memory(Context& context, const Memory& memory, bool writable) {
    RegisteredMemory registered = context.registrations().acquire(
        memory.spans(), writable ? Access::kRemoteWrite : Access::kRemoteRead);
    Encoder out;
    out.put_string(RemoteKeys::serialize(memory, registered, [&](const Registration& part) {
      return &part - registered.parts().data();
    }));
    for (const Registration& part : registered.parts()) out.put_string(mapping_of(part).packed_key);
    return {out.take(), std::move(registered)};
  }

  /// Throws FormatError unless the keys cover `size` bytes. UCX's own part cannot be checked.
  GrantKeys(Decoder keys, uint64_t size) : windows(keys.get_string(), size) {
    while (!keys.empty()) packed.emplace_back(keys.get_string());
    for (const RemoteKeys::Window& window : windows.windows()) {
      if (window.key >= packed.size()) throw FormatError("the grant's keys are damaged");
    }
  }

  RemoteKeys windows;
  std::vector<std::string> packed;
};

}  // namespace towline::ucx
