#pragma once

#include <memory>

#include <towline/storage/layout/tensor_set.hpp>
#include <towline/transport/transfer.hpp>

namespace towline {

class Loop;

/// Transfers within this process, on a thread of its own. Any thread may use it.
/// Destroying it finishes the copies that have started; those still gated fail when their gate
/// opens.
class Copier {
 public:
  Copier();
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  ~Copier();

  /// Fills each tensor of `into` from its namesake in `from`, once `after` has ended.
  /// Throws for an unknown name or a mismatch.
  Transfer copy(const TensorSet& from, const TensorSet& into,
                const std::optional<Event>& after = std::nullopt) const;

 private:
  std::shared_ptr<Loop> loop_;
};

}  // namespace towline
