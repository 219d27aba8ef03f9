#include <utility>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/engine/base/quota.hpp>

namespace towline::pooling {

Quota::Charge::~Charge() {
  const std::scoped_lock lock(quota_.mutex_);
  quota_.usage_.used -= size_;
  if (reclaimable_) quota_.usage_.reclaimable -= size_;
}

void Quota::Charge::set_reclaimable(bool reclaimable) {
  if (std::exchange(reclaimable_, reclaimable) == reclaimable) return;
  const std::scoped_lock lock(quota_.mutex_);
  uint64_t& total = quota_.usage_.reclaimable;
  total = reclaimable ? total + size_ : total - size_;
}

QuotaUsage Quota::room() const {
  const std::scoped_lock lock(mutex_);
  return usage_;
}

Quota::ChargePtr Quota::charge(uint64_t size, bool only_if_free) {
  ChargePtr charge(new Charge(*this));
  const std::scoped_lock lock(mutex_);
  if (only_if_free && size > usage_.free()) return nullptr;
  usage_.used += size;
  charge->size_ = size;
  return charge;
}

Quota::ChargePtr Quota::take(const std::string& name, uint64_t size) {
  if (ChargePtr taken = try_take(size)) return taken;
  const QuotaUsage now = room();
  const bool on_disk = medium_ == Medium::kDisk;
  throw ResourceError(on_disk ? "the data folder is full: " : "the pool is full: ", quote(name),
                      " needs ", format_bytes(size), " of this node, and ",
                      format_bytes(now.free()), " of ", format_bytes(now.capacity),
                      " are free (remove old versions, or ",
                      on_disk ? "raise --disk-capacity)" : "add a node)");
}

}  // namespace towline::pooling
