#pragma once

#include <functional>

#include <towline/storage/memory/allocation.hpp>

// These functions make and map memory files. `Allocation::create` uses one for shared memory. A
// publisher fills and seals one on its own thread, and a node maps it on a job's thread. They
// block, and any thread may call them.

namespace towline {

/// Returns zeroed memory that only this process can write to, and others can map from its `file`.
std::shared_ptr<Allocation> create_shared_memory(uint64_t size);

/// Returns a memory file that `fill` has written, and that nobody can change any more. `fill` gets
/// the file's bytes, pinned for `device`, and must not keep them.
Descriptor fill_and_seal(uint64_t size, Device& device,
                         const std::function<void(const std::shared_ptr<Allocation>&)>& fill);

/// Maps the result of another process's `fill_and_seal`, read-only. Throws FormatError unless the
/// file has `size` bytes, and is sealed against every change.
std::shared_ptr<Allocation> map_sealed_file(Descriptor file, uint64_t size);

}  // namespace towline
