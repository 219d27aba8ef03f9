#pragma once

#include <atomic>
#include <filesystem>
#include <map>
#include <memory>

#include <towline/common/progress.hpp>
#include <towline/storage/layout/layout.hpp>
#include <towline/storage/layout/plan.hpp>

namespace towline {

/// A model's safetensors files, and the configuration and tokenizer files beside them. Copies share
/// the open files, and any thread may use one.
///
/// A file that is renamed, replaced or removed stays readable. One that is rewritten in place makes
/// every later read of it throw FormatError.
class Checkpoint {
 public:
  /// Opens a safetensors file, a shard index, or a folder that holds either. In a folder, a
  /// `variant` such as "fp16" chooses that variant's files. It reads the headers, and no tensors
  /// except those that `save_safetensors` noted as tied, which it compares.
  ///
  /// Throws NotFoundError or FormatError, naming the file and the cause. Throws
  /// InvalidArgumentError for what is not one whole model: a shard of a set, a pipeline, or a
  /// folder that holds both an adapter and a model.
  explicit Checkpoint(const std::filesystem::path& path, std::string_view variant = {});

  /// Opens the tensors alone. The result has no `files`, and may be a part of a model.
  static Checkpoint tensors_only(const std::filesystem::path& path);

  /// Returns the path that the checkpoint was opened with.
  const std::filesystem::path& path() const;
  /// Returns the tensors, laid out by `pack_layout`. Tied tensors are aliases, and padding reads as
  /// zeros.
  const Layout& layout() const;
  /// Returns the name by which a loader finds these weights, such as "model",
  /// "diffusion_pytorch_model" or "adapter_model". It is empty if the files have a name that no
  /// loader looks for.
  const std::string& stem() const;
  /// Returns the headers' metadata, without Towline's note of ties. Where shards differ, the first
  /// one wins.
  const std::map<std::string, std::string>& metadata() const;
  /// Reads the configuration and tokenizer files, and returns their contents by name.
  std::map<std::string, std::string> files() const;

  /// Carries out `plan`, which goes from the offsets of `layout()` to those of `into`, and waits
  /// for it. The caller must first wait for any work that is queued on the devices of `into`.
  /// Throws CancelledError if `cancelled` turns true. Once it has returned or thrown, nothing more
  /// is written to `into`.
  void read(const Plan& plan, const Memory& into, const std::atomic<bool>& cancelled = false,
            Progress* progress = nullptr) const;

 private:
  struct OpenCheckpoint;

  explicit Checkpoint(std::shared_ptr<const OpenCheckpoint> state) : state_(std::move(state)) {}

  std::shared_ptr<const OpenCheckpoint> state_;
};

}  // namespace towline
