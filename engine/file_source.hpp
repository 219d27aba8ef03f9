#pragma once

#include <towline/engine/source.hpp>
#include <towline/storage/layout/checkpoint.hpp>

namespace towline {

/// A source that reads a checkpoint's tensors from its files each time, on a thread of its own.
class FileSource final : public Source {
 public:
  explicit FileSource(Checkpoint checkpoint) : checkpoint_(std::move(checkpoint)) {}

  const Checkpoint& checkpoint() const { return checkpoint_; }

  const Layout& layout() const override { return checkpoint_.layout(); }
  std::string describe() const override;
  Transfer read(TensorSet into, std::optional<Event> after) const override {
    return read_parts(std::move(into), {}, std::move(after));
  }
  Transfer read_parts(TensorSet into, const Recipes& recipes,
                      std::optional<Event> after) const override;

 private:
  const Checkpoint checkpoint_;
  /// This member is last, so that its thread ends before the files are closed.
  Copier copier_;
};

}  // namespace towline
