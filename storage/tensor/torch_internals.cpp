#include <torch/version.h>

#include <array>
#include <cstring>

#include <towline/common/error.hpp>
#include <towline/storage/tensor/torch_internals.hpp>

namespace towline {
namespace {

template <class Storage>
concept HasPublicClear = requires(Storage storage) { storage.clear_data_ptr_access_error_msg_(); };

void clear_flag(HasPublicClear auto& storage) { storage.clear_data_ptr_access_error_msg_(); }

// An older PyTorch has no call that clears the flag, and an explicit instantiation is the one place
// where C++ lets a private member be named. With a newer PyTorch the instantiation names this
// stand-in's member instead, so the build does not depend on the private one.
struct FlagStandIn {
  bool throw_on_immutable_data_ptr_;
};
using FlagHolder =
    std::conditional_t<HasPublicClear<c10::StorageImpl>, FlagStandIn, c10::StorageImpl>;

[[maybe_unused]] void clear_flag(FlagHolder& holder);

template <auto kFlag>
struct PrivateFlag {
  static_assert(std::is_same_v<decltype(kFlag), bool FlagHolder::*>,
                "this PyTorch's StorageImpl::throw_on_immutable_data_ptr_ is not a bool field");
  friend void clear_flag(FlagHolder& holder) { holder.*kFlag = false; }
};

// If this line does not compile, PyTorch has neither the public call nor the private flag.
template struct PrivateFlag<&FlagHolder::throw_on_immutable_data_ptr_>;

void check_assumption(bool holds, const char* otherwise) {
  if (holds) return;
  throw ResourceError("Towline cannot work with PyTorch " TORCH_VERSION ": ", otherwise,
                      " (use another release of PyTorch)");
}

}  // namespace

void allow_data_access(c10::StorageImpl& storage) { clear_flag(storage); }

void check_data_access(void (*allow)(c10::StorageImpl&)) {
  char byte = 0;
  c10::StorageImpl scratch({}, 1, c10::DataPtr(nullptr, c10::kCPU), nullptr, /*resizable=*/false);
  scratch.release_data_and_set_meta_custom_data_ptr_error_msg_("the storage is evicted");
  // This avoids `attempt`, since asking a c10::Error for its text makes PyTorch build a backtrace.
  const auto allows = [](const auto& access) {
    try {
      access();
      return true;
    } catch (const std::exception&) {
      return false;
    }
  };
  const auto read = [&] { scratch.data(); };
  const auto write = [&] { scratch.mutable_data(); };
  check_assumption(!allows(read) && !allows(write), "a storage cannot be made to refuse access");
  allow(scratch);
  scratch.set_data_ptr_noswap(c10::DataPtr(&byte, c10::kCPU));
  check_assumption(allows(read) && allows(write) && scratch.data() == &byte,
                   "a storage cannot be made to allow access again");
}

bool is_same_count(const c10::VariableVersion& first, const c10::VariableVersion& second) {
  // PyTorch cannot compare two handles, but each is only a private pointer to its count.
  static_assert(sizeof(first) == sizeof(void*),
                "this PyTorch's VariableVersion is not one pointer");
  const auto same = [](const void* one, const void* other) {
    return std::memcmp(one, other, sizeof(void*)) == 0;
  };
  static const bool kIsComparable = [&] {
    const c10::VariableVersion count(0);
    const std::array others{count, c10::VariableVersion(0)};
    return same(&count, &others.front()) && !same(&count, &others.back());
  }();
  check_assumption(kIsComparable, "two tensors' version counts cannot be compared");
  return same(&first, &second);
}

}  // namespace towline
