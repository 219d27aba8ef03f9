#pragma once

#include <towline/transport/group.hpp>

namespace towline::pooling {

/// The processes that publish one version: the ranks of a group, or this process alone.
/// `publish_parts` exchanges its messages through it, on its caller's thread.
class Publishers {
 public:
  /// `group` may be null, and must outlive this object.
  explicit Publishers(const Group* group) : group_(group) {}

  int rank() const { return group_ != nullptr ? group_->rank() : 0; }
  /// Returns every rank's `bytes` on rank 0, and nothing on the others.
  std::vector<std::string> gather(std::string_view bytes) const;
  /// Returns rank 0's `bytes` on every rank.
  std::string broadcast(std::string_view bytes) const;
  /// Returns true on every rank if `holds` is true on any.
  bool any(bool holds) const;
  void barrier() const;

 private:
  const Group* group_;
};

}  // namespace towline::pooling
