#include <algorithm>
#include <array>
#include <memory_resource>
#include <unordered_map>

#include <towline/common/error.hpp>
#include <towline/common/prefetch.hpp>
#include <towline/common/recycler.hpp>
#include <towline/storage/tensor/borrow.hpp>
#include <towline/storage/tensor/devices.hpp>
#include <towline/storage/tensor/storages.hpp>
#include <towline/storage/tensor/tensor_state.hpp>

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
  if (!tensor.is_cpu() && !tensor.is_cuda() && !tensor.is_meta()) {
    throw InvalidArgumentError("it is on ", tensor.device().str(),
                               "; only CPU and CUDA tensors can move");
  }
  if (is_lazy(tensor)) {
    throw InvalidArgumentError("it is a lazy conjugate or negation (call resolve_conj() and ",
                               "resolve_neg())");
  }
}

/// Sets `view` to the tensor's dtype, shape and strides, and reuses the memory that `view` has.
void set_view(View& view, const at::Tensor& tensor) {
  view.dtype = to_dtype(tensor.scalar_type());
  view.shape.assign(tensor.sizes().begin(), tensor.sizes().end());
  view.strides.assign(tensor.strides().begin(), tensor.strides().end());
  view.validate();
}

/// Prefetches the objects of the tensors that come later. Each tensor's objects lie beside its
/// data, so each is a miss in the caches and the TLB, and prefetching lets the misses overlap.
[[gnu::always_inline]] inline void prefetch_ahead(std::span<const TensorRef> rest) {
  const auto impl_at = [&](size_t index) { return rest[index].tensor->unsafeGetTensorImpl(); };
  if (rest.size() > 2 * kPrefetchLead) prefetch(impl_at(2 * kPrefetchLead));
  if (rest.size() > kPrefetchLead) {
    prefetch(impl_at(kPrefetchLead)->unsafe_storage().unsafeGetStorageImpl());
  }
}

/// Memory for the lists that last only as long as one call. Those of a few tensors fit on the
/// stack.
class ScratchMemory final : public std::pmr::monotonic_buffer_resource {
 public:
  ScratchMemory() : monotonic_buffer_resource(&stack_, sizeof stack_) {}

 private:
  std::array<std::byte, 512> stack_;
};

/// Lays tensors end to end in their given order. Tensors that overlap in memory overlap in the
/// layout too.
class LayoutBuilder {
 public:
  /// A range of the result's bytes, and the index of the tensor whose storage holds it.
  struct StorageRange {
    Region addresses;
    size_t tensor;
  };

  /// Calls `on_view` with each tensor's name and view. `base_of` must return the address of a
  /// tensor's storage.
  template <class OnView, class BaseOf>
  LayoutBuilder(std::span<const TensorRef> tensors, bool meta_allowed, OnView on_view,
                BaseOf base_of, ScratchMemory& scratch)
      : tensors_(tensors), offsets_(tensors.size(), &scratch), found_(&scratch), ranges_(&scratch) {
    found_.reserve(tensors.size());
    thread_local View view;  // Its memory is kept for the next call.
    for (size_t index = 0; index < tensors.size(); ++index) {
      prefetch_ahead(tensors.subspan(index));
      const auto [name, tensor] = tensors[index];
      try {
        check_movable(*tensor, meta_allowed);
        set_view(view, *tensor);
        on_view(name, view);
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

  std::span<const uint64_t> offsets() const { return offsets_; }

  Layout layout() const {
    std::vector<Layout::Entry> entries(tensors_.size());
    for (size_t index = 0; index < entries.size(); ++index) {
      entries[index].name = tensors_[index].name;
      set_view(entries[index].view, *tensors_[index].tensor);
      entries[index].view.offset = offsets_[index];
    }
    return Layout(std::move(entries));
  }

  std::span<const StorageRange> ranges() const { return ranges_; }

 private:
  [[noreturn]] static void refuse(std::string_view name, std::string_view cause) {
    throw InvalidArgumentError(name.empty() ? "the tensor" : "tensor " + quote(name), ": ", cause);
  }

  void arrange() {
    // The heap hands out addresses in long ascending runs, on which a merge sort is faster than a
    // quicksort.
    if (found_.size() > 1) std::ranges::stable_sort(found_, {}, &StorageRange::addresses);
    // Each cluster is a run of overlapping tensors, stored at the index of the first that was
    // given.
    std::pmr::vector<std::span<const StorageRange>> clusters(offsets_.size(),
                                                             found_.get_allocator());
    for (auto first = found_.begin(); first != found_.end();) {
      uint64_t end = first->addresses.end();
      auto last = first + 1;
      for (; last != found_.end() && last->addresses.start < end; ++last) {
        end = std::max(end, last->addresses.end());
      }
      const std::span<const StorageRange> cluster(first, last);
      clusters[std::ranges::min(cluster, {}, &StorageRange::tensor).tensor] = cluster;
      first = last;
    }
    ranges_.reserve(found_.size());
    uint64_t offset = 0;
    for (const auto cluster : clusters) {
      if (cluster.empty()) continue;
      const uint64_t start = cluster.front().addresses.start;
      uint64_t end = start;
      for (const auto& [addresses, tensor] : cluster) {
        offsets_[tensor] = offset + (addresses.start - start);
        if (addresses.end() <= end) continue;
        ranges_.push_back({{end, addresses.end() - end}, tensor});
        end = addresses.end();
      }
      offset += end - start;
    }
  }

  std::span<const TensorRef> tensors_;
  std::pmr::vector<uint64_t> offsets_;
  std::pmr::vector<StorageRange> found_;
  std::pmr::vector<StorageRange> ranges_;
};

/// A layout that this thread borrowed lately, and is likely to borrow again. Its contents are also
/// kept in three flat arrays, which are far quicker to compare than the layout's own names and
/// shapes, since those are scattered over the heap.
class RecentLayout {
 public:
  /// Returns this thread's cache entry for a set of that many tensors.
  static RecentLayout& for_count(size_t tensors) {
    thread_local std::array<RecentLayout, 7> recent;
    return recent[tensors % recent.size()];
  }

  RecentLayout() : RecentLayout(Layout()) {}
  explicit RecentLayout(Layout layout) : layout_(std::make_shared<Layout>(std::move(layout))) {
    for (const auto& [name, view] : layout_->entries()) {
      names_ += name;
      each_number(name, view, [&](int64_t number) { numbers_.push_back(number); });
      offsets_.push_back(view.offset);
    }
  }

  const std::shared_ptr<const Layout>& layout() const { return layout_; }

  /// Compares tensors with the layout's entries, one at a time and in order.
  class Comparison {
   public:
    explicit Comparison(const RecentLayout& with)
        : names_(with.names_), numbers_(with.numbers_), offsets_(with.offsets_) {}

    /// Compares the next tensor. The view's offset is ignored, since it is not known yet.
    void next(std::string_view name, const View& view) {
      each_number(name, view, [&](int64_t number) {
        equal_ = equal_ && !numbers_.empty() && numbers_.front() == number;
        if (equal_) numbers_ = numbers_.subspan(1);
      });
      equal_ = equal_ && names_.starts_with(name);
      if (equal_) names_.remove_prefix(name.size());
    }

    /// Returns true if the tensors matched all of the entries, and the entries lie at `offsets`.
    bool is_equal_at(std::span<const uint64_t> offsets) const {
      return equal_ && std::ranges::equal(offsets, offsets_);
    }

   private:
    bool equal_ = true;
    std::string_view names_;
    std::span<const int64_t> numbers_;
    std::span<const uint64_t> offsets_;
  };

 private:
  template <class Visit>
  static void each_number(std::string_view name, const View& view, Visit visit) {
    visit(std::ssize(name));
    visit(view.dtype.id());
    visit(std::ssize(view.shape));
    for (size_t dim = 0; dim < view.shape.size(); ++dim) {
      visit(view.shape[dim]);
      visit(view.strides[dim]);
    }
  }

  std::shared_ptr<const Layout> layout_;
  std::string names_;
  /// The numbers that `each_number` gives for each entry in turn.
  std::vector<int64_t> numbers_;
  std::vector<uint64_t> offsets_;
};

struct BorrowedTensors final : VersionCounts {
  ResizeLock resize_lock;
};

uint64_t address_of(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.storage().data());
}

std::vector<TensorRef> refer_to(const NamedTensors& tensors) {
  std::vector<TensorRef> references;
  references.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) references.push_back({name, &tensor});
  return references;
}

}  // namespace

TensorSet borrow(std::span<const TensorRef> tensors) {
  const auto borrowed = make_recycled<BorrowedTensors>();
  borrowed->reserve(tensors.size());
  ScratchMemory scratch;
  std::pmr::vector<std::shared_ptr<Allocation>> owners(tensors.size(), &scratch);
  RecentLayout& recent = RecentLayout::for_count(tensors.size());
  RecentLayout::Comparison comparison(recent);
  const LayoutBuilder builder(
      tensors, false, [&](std::string_view name, const View& view) { comparison.next(name, view); },
      [&](const at::Tensor& tensor, size_t index) {
        owners[index] = borrowed->resize_lock.add(tensor.storage());
        borrowed->add(tensor);
        if (tensor.is_cuda() && owners[index]->device() == nullptr) {
          // This is an offloaded weight in pinned memory. No transfer would wait on a stream for
          // host memory, so the wait is here.
          to_device(tensor.device())->current_stream()->mark()->wait();
        }
        return address_of(tensor);
      },
      scratch);
  if (!comparison.is_equal_at(builder.offsets())) recent = RecentLayout(builder.layout());
  std::vector<Span> spans;
  spans.reserve(builder.ranges().size());
  for (const auto& [addresses, tensor] : builder.ranges()) {
    spans.push_back(
        {static_cast<std::byte*>(addresses.pointer()), addresses.size, std::move(owners[tensor])});
  }
  if (spans.empty() && !tensors.empty()) {  // Empty tensors are on a device too.
    const Location where = Location::on(to_device(tensors[0].tensor->device()));
    spans.push_back({nullptr, 0, Allocation::create(0, where)});
  }
  return {recent.layout(), Memory(std::move(spans), borrowed)};
}

TensorSet borrow(const NamedTensors& tensors) { return borrow(refer_to(tensors)); }

TensorSet borrow(const at::Tensor& tensor) { return borrow(std::array{TensorRef{"", &tensor}}); }

Layout describe(const NamedTensors& tensors) {
  // Storages on `meta` get made-up addresses, above any real address.
  uint64_t next = uint64_t{1} << 63U;
  std::unordered_map<const c10::StorageImpl*, uint64_t> bases;
  const auto base_of = [&](const at::Tensor& tensor, size_t /*index*/) {
    if (!tensor.is_meta()) return address_of(tensor);
    const auto [base, added] = bases.emplace(tensor.storage().unsafeGetStorageImpl(), next);
    if (added) next += tensor.storage().nbytes();
    return base->second;
  };
  ScratchMemory scratch;
  return LayoutBuilder(refer_to(tensors), true, [](auto&&...) {}, base_of, scratch).layout();
}

}  // namespace towline
