#pragma once

namespace towline {

/// Makes `Tensor::record_stream` keep Towline's memory from being freed or refilled until the
/// stream has finished with it. PyTorch's allocator ignores memory that is not its own. Other
/// tensors are not affected.
///
/// `to_device` calls this for each GPU that it converts, on any thread, and only the first call
/// does anything. The hook runs on whichever thread calls `record_stream`.
void hook_record_stream();

}  // namespace towline
