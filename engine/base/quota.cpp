#include <utility>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/engine/base/quota.hpp>

namespace towline::pooling {

void Quota::Charge::update(bool is_held, bool reclaimable) {
  auto& [size, charges, reclaimable_charges] = *bytes_;
  QuotaUsage& usage = quota_.usage_;
  if (charges > 0) usage.used -= size;
  if (charges > 0 && reclaimable_charges == charges) usage.reclaimable -= size;
  charges += static_cast<size_t>(is_held) - std::exchange(is_held_, is_held);
  reclaimable_charges +=
      static_cast<size_t>(reclaimable) - std::exchange(reclaimable_, reclaimable);
  if (charges > 0) usage.used += size;
  if (charges > 0 && reclaimable_charges == charges) usage.reclaimable += size;
}

Quota::Charge::~Charge() {
  const std::scoped_lock lock(quota_.mutex_);
  update(false, false);
}

void Quota::Charge::set_reclaimable(bool reclaimable) {
  const std::scoped_lock lock(quota_.mutex_);
  update(true, reclaimable);
}

Quota::ChargePtr Quota::Charge::share() const {
  ChargePtr other(new Charge(quota_, bytes_));
  other->set_reclaimable(false);
  return other;
}

bool Quota::Charge::is_shared() const {
  const std::scoped_lock lock(quota_.mutex_);
  return bytes_->charges > 1;
}

QuotaUsage Quota::room() const {
  const std::scoped_lock lock(mutex_);
  return usage_;
}

Quota::ChargePtr Quota::charge(uint64_t size, bool only_if_free) {
  ChargePtr charge(new Charge(*this, std::make_shared<Charge::ChargedBytes>(size)));
  const std::scoped_lock lock(mutex_);
  if (only_if_free && size > usage_.free()) return nullptr;
  charge->update(true, false);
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
