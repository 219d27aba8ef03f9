#pragma once

namespace towline {

/// Makes `Tensor::record_stream` keep Towline's memory from being freed or refilled until the
/// stream has done with it. PyTorch's allocator ignores memory that is not its own. Other tensors
/// are not affected, and only the first call does anything.
void hook_record_stream();

}  // namespace towline
