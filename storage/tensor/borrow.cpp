#include <algorithm>
#include <numeric>
#include <unordered_map>

#include <towline/common/error.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/host_storage.hpp>

namespace towline {
namespace {

View view_of(const at::Tensor& tensor, bool meta_allowed) {
  if (!tensor.defined()) throw InvalidArgumentError("it is undefined");
  if (tensor.key_set().has(c10::DispatchKey::Python)) {
    throw InvalidArgumentError("it is a wrapper subclass, such as DTensor (pass its local tensor)");
  }
  if (tensor.layout() != c10::kStrided || tensor.is_nested() || !tensor.has_storage()) {
    throw InvalidArgumentError("it is sparse, nested or opaque; only strided tensors can move");
  }
  if (tensor.is_meta() && !meta_allowed) {
    throw InvalidArgumentError("it is on the meta device, and so has no values");
  }
  if (!tensor.is_cpu() && !tensor.is_meta()) {
    throw InvalidArgumentError("it is on ", tensor.device().str(), "; only CPU tensors can move");
  }
  if (tensor.is_conj() || tensor.is_neg()) {
    throw InvalidArgumentError("it is a lazy conjugate or negation (call resolve_conj() and ",
                               "resolve_neg())");
  }
  View view{to_dtype(tensor.scalar_type()), tensor.sizes().vec(), tensor.strides().vec()};
  view.offset = tensor.storage_offset() * view.dtype.size();
  view.validate();
  if (view.numel() != 0 && view.region().end() > tensor.storage().nbytes()) {
    throw InvalidArgumentError("its storage has been freed or shrunk");
  }
  return view;
}

/// Lays tensors end to end in their given order, with those that overlap in memory overlapping.
class Arranger {
 public:
  /// Part of the result's bytes, and the tensor whose storage they are in.
  struct Stretch {
    Region addresses;
    size_t tensor;
  };

  /// `base_of` gives the address of a tensor's storage.
  template <class BaseOf>
  Arranger(const NamedTensors& tensors, bool meta_allowed, BaseOf base_of) {
    entries_.reserve(tensors.size());
    for (const auto& [name, tensor] : tensors) {
      try {
        View view = view_of(tensor, meta_allowed);
        if (view.numel() != 0) {
          found_.push_back({{base_of(tensor, entries_.size()) + view.offset, view.region().size},
                            entries_.size()});
        }
        view.offset = 0;
        entries_.push_back({name, std::move(view)});
      } catch (const c10::Error& error) {
        refuse(name, error.what_without_backtrace());
      } catch (const Error& error) {
        refuse(name, error.what());
      }
    }
    arrange();
  }

  Layout take_layout() { return Layout(std::move(entries_)); }
  const std::vector<Stretch>& stretches() const { return stretches_; }

 private:
  [[noreturn]] static void refuse(const std::string& name, std::string_view cause) {
    throw InvalidArgumentError(name.empty() ? "the tensor" : "tensor " + quote(name), ": ", cause);
  }

  void arrange() {
    std::ranges::sort(found_, {}, &Stretch::addresses);
    // Runs of overlapping tensors, each under the position of the first that was given.
    std::vector<std::span<const Stretch>> clusters(entries_.size());
    for (auto first = found_.begin(); first != found_.end();) {
      uint64_t end = first->addresses.end();
      auto last = first + 1;
      for (; last != found_.end() && last->addresses.start < end; ++last) {
        end = std::max(end, last->addresses.end());
      }
      const std::span<const Stretch> cluster(first, last);
      clusters[std::ranges::min(cluster, {}, &Stretch::tensor).tensor] = cluster;
      first = last;
    }
    uint64_t offset = 0;
    for (const auto cluster : clusters) {
      if (cluster.empty()) continue;
      const uint64_t start = cluster.front().addresses.start;
      uint64_t end = start;
      for (const auto& [addresses, tensor] : cluster) {
        entries_[tensor].view.offset = offset + (addresses.start - start);
        if (addresses.end() <= end) continue;
        stretches_.push_back({{end, addresses.end() - end}, tensor});
        end = addresses.end();
      }
      offset += end - start;
    }
  }

  std::vector<Layout::Entry> entries_;
  std::vector<Stretch> found_;
  std::vector<Stretch> stretches_;
};

uint64_t address_of(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.storage().data());
}

}  // namespace

TensorSet borrow(const NamedTensors& tensors) {
  const auto lock = std::make_shared<ResizeLock>();
  std::vector<std::shared_ptr<Allocation>> owners(tensors.size());
  Arranger arranger(tensors, false, [&](const at::Tensor& tensor, size_t index) {
    owners[index] = owner_of(tensor.storage());
    lock->add(tensor.storage());
    return address_of(tensor);
  });
  std::vector<Span> spans;
  spans.reserve(arranger.stretches().size());
  for (const auto& [addresses, tensor] : arranger.stretches()) {
    const Allocation& owner = *owners[tensor];
    spans.push_back({owner.data() + (addresses.start - owner.region().start), addresses.size,
                     std::move(owners[tensor])});
  }
  return {std::make_shared<const Layout>(arranger.take_layout()), Memory(std::move(spans), lock)};
}

TensorSet borrow(const at::Tensor& tensor) { return borrow(NamedTensors{{"", tensor}}); }

Layout describe(const NamedTensors& tensors) {
  // Storages on meta get made-up addresses, above any real one.
  uint64_t next = uint64_t{1} << 63U;
  std::unordered_map<const c10::StorageImpl*, uint64_t> bases;
  const auto base_of = [&](const at::Tensor& tensor, size_t /*index*/) {
    if (!tensor.is_meta()) return address_of(tensor);
    const auto [base, added] = bases.emplace(tensor.storage().unsafeGetStorageImpl(), next);
    if (added) next += tensor.storage().nbytes();
    return base->second;
  };
  return Arranger(tensors, true, base_of).take_layout();
}

}  // namespace towline
