#pragma once

#include <c10/core/TensorImpl.h>

// The two places where Towline may depend on a private member of a PyTorch class, with the checks
// of what each assumes. MovableStorage and `cat` call these functions, on any thread. Importing the
// Python package runs `check_data_access`.

namespace towline {

/// Undoes `StorageImpl::release_data_and_set_meta_custom_data_ptr_error_msg_`, so that the storage
/// gives out its pointer again. The caller must then set that pointer, which is when an older
/// PyTorch takes note. This uses PyTorch's own call where there is one, and else a private flag.
void allow_data_access(c10::StorageImpl& storage);

/// Throws ResourceError, naming the PyTorch release, unless a scratch storage can be made to refuse
/// access and gives out its pointer again after `allow`. Only tests pass another function.
void check_data_access(void (*allow)(c10::StorageImpl&) = allow_data_access);

/// Returns true if the two handles refer to one version count, as those of a tensor and its views
/// do. The first call throws ResourceError if this PyTorch's handles cannot be compared.
bool is_same_count(const c10::VariableVersion& first, const c10::VariableVersion& second);

}  // namespace towline
