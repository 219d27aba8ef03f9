#include <algorithm>
#include <array>
#include <unordered_map>

#include <towline/common/error.hpp>
#include <towline/common/recycler.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/host_storage.hpp>

namespace towline {
namespace {

void check_movable(const at::Tensor& tensor, bool meta_allowed) {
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
}

View view_of(const at::Tensor& tensor) {
  View view{to_dtype(tensor.scalar_type()), tensor.sizes().vec(), tensor.strides().vec()};
  view.validate();
  return view;
}

bool describes(const Layout::Entry& entry, const TensorRef& given) {
  const at::Tensor& tensor = *given.tensor;
  return entry.name == given.name && entry.view.dtype == to_dtype(tensor.scalar_type()) &&
         tensor.sizes().equals(entry.view.shape) && tensor.strides().equals(entry.view.strides);
}

/// Lays tensors end to end in their given order, with those that overlap in memory overlapping.
class Arranger {
 public:
  /// Part of the result's bytes, and the tensor whose storage they are in.
  struct Stretch {
    Region addresses;
    size_t tensor;
  };

  /// `base_of` gives the address of a tensor's storage. `likely` has as many entries as there are
  /// tensors, and spares describing them for as long as it is right.
  template <class BaseOf>
  Arranger(std::span<const TensorRef> tensors, bool meta_allowed, const Layout* likely,
           BaseOf base_of)
      : likely_(likely), offsets_(tensors.size()) {
    found_.reserve(tensors.size());
    for (size_t index = 0; index < tensors.size(); ++index) {
      const auto [name, tensor] = tensors[index];
      try {
        check_movable(*tensor, meta_allowed);
        const View& view = note(tensors[index], index);
        const Region bytes{tensor->storage_offset() * view.dtype.size(), view.region().size};
        if (bytes.size == 0) continue;
        if (!Region{0, tensor->storage().nbytes()}.contains(bytes)) {
          throw InvalidArgumentError("its storage has been freed or shrunk");
        }
        found_.push_back({{base_of(*tensor, index) + bytes.start, bytes.size}, index});
      } catch (const c10::Error& error) {
        refuse(name, error.what_without_backtrace());
      } catch (const Error& error) {
        refuse(name, error.what());
      }
    }
    arrange();
  }

  bool is_as_likely() const {
    const auto offset_of = [](const Layout::Entry& entry) { return entry.view.offset; };
    return likely_ != nullptr && std::ranges::equal(likely_->entries(), offsets_, {}, offset_of);
  }

  Layout take_layout() {
    doubt(offsets_.size());
    for (size_t index = 0; index < offsets_.size(); ++index) {
      entries_[index].view.offset = offsets_[index];
    }
    return Layout(std::move(entries_));
  }

  const std::vector<Stretch>& stretches() const { return stretches_; }

 private:
  [[noreturn]] static void refuse(std::string_view name, std::string_view cause) {
    throw InvalidArgumentError(name.empty() ? "the tensor" : "tensor " + quote(name), ": ", cause);
  }

  const View& note(const TensorRef& given, size_t index) {
    if (likely_ != nullptr && describes(likely_->entries()[index], given)) {
      return likely_->entries()[index].view;
    }
    doubt(index);
    return entries_.emplace_back(std::string(given.name), view_of(*given.tensor)).view;
  }

  /// Goes on with entries of its own, after the first `right` likely ones.
  void doubt(size_t right) {
    entries_.reserve(offsets_.size());
    if (const Layout* likely = std::exchange(likely_, nullptr)) {
      std::ranges::copy(std::span(likely->entries()).first(right), std::back_inserter(entries_));
    }
  }

  void arrange() {
    std::ranges::sort(found_, {}, &Stretch::addresses);
    // Runs of overlapping tensors, each under the position of the first that was given.
    std::vector<std::span<const Stretch>> clusters(offsets_.size());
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
    stretches_.reserve(found_.size());
    uint64_t offset = 0;
    for (const auto cluster : clusters) {
      if (cluster.empty()) continue;
      const uint64_t start = cluster.front().addresses.start;
      uint64_t end = start;
      for (const auto& [addresses, tensor] : cluster) {
        offsets_[tensor] = offset + (addresses.start - start);
        if (addresses.end() <= end) continue;
        stretches_.push_back({{end, addresses.end() - end}, tensor});
        end = addresses.end();
      }
      offset += end - start;
    }
  }

  const Layout* likely_;
  std::vector<Layout::Entry> entries_;
  std::vector<uint64_t> offsets_;
  std::vector<Stretch> found_;
  std::vector<Stretch> stretches_;
};

uint64_t address_of(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.storage().data());
}

/// The layout that this thread last borrowed with so many tensors, or null. Programs move the same
/// sets again and again.
std::shared_ptr<const Layout>& recent_layout(size_t count) {
  thread_local std::array<std::shared_ptr<const Layout>, 7> recent;
  auto& slot = recent[count % recent.size()];
  if (slot && slot->entries().size() != count) slot = nullptr;
  return slot;
}

std::vector<TensorRef> refer_to(const NamedTensors& tensors) {
  std::vector<TensorRef> references;
  references.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) references.push_back({name, &tensor});
  return references;
}

}  // namespace

TensorSet borrow(std::span<const TensorRef> tensors) {
  const auto lock = make_recycled<ResizeLock>();
  std::vector<std::shared_ptr<Allocation>> owners(tensors.size());
  std::shared_ptr<const Layout> layout = recent_layout(tensors.size());
  Arranger arranger(tensors, false, layout.get(), [&](const at::Tensor& tensor, size_t index) {
    owners[index] = lock->add(tensor.storage());
    return address_of(tensor);
  });
  if (!arranger.is_as_likely()) {
    recent_layout(tensors.size()) = layout = std::make_shared<Layout>(arranger.take_layout());
  }
  std::vector<Span> spans;
  spans.reserve(arranger.stretches().size());
  for (const auto& [addresses, tensor] : arranger.stretches()) {
    spans.push_back(
        {static_cast<std::byte*>(addresses.pointer()), addresses.size, std::move(owners[tensor])});
  }
  return {std::move(layout), Memory(std::move(spans), lock)};
}

TensorSet borrow(const NamedTensors& tensors) { return borrow(refer_to(tensors)); }

TensorSet borrow(const at::Tensor& tensor) { return borrow(std::array{TensorRef{"", &tensor}}); }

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
  return Arranger(refer_to(tensors), true, nullptr, base_of).take_layout();
}

}  // namespace towline
