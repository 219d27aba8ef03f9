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

  /// The path that it was opened with.
  const std::filesystem::path& path() const;
  /// The tensors, laid out by `pack_layout`. Tied tensors are aliases, and padding reads as zeros.
  const Layout& layout() const;
  /// The name by which a loader finds these weights, such as "model", "diffusion_pytorch_model" or
  /// "adapter_model". It is empty if the files have a name that no loader looks for.
  const std::string& stem() const;
  /// The headers' metadata, without Towline's note of ties. Where shards differ, the first counts.
  const std::map<std::string, std::string>& metadata() const;
  /// Reads the configuration and tokenizer files, and returns their contents by name.
  std::map<std::string, std::string> files() const;

  /// Carries out `plan`, which goes from the offsets of `layout()` to those of `into`, and waits
  /// for that. Work that is queued on the devices of `into` is the caller's to wait for first.
  /// Throws CancelledError if `cancelled` turns true. However it ends, `into` is touched no more.
  void read(const Plan& plan, const Memory& into, const std::atomic<bool>& cancelled = false,
            Progress* progress = nullptr) const;

 private:
  struct OpenCheckpoint;

  explicit Checkpoint(std::shared_ptr<const OpenCheckpoint> state) : state_(std::move(state)) {}

  std::shared_ptr<const OpenCheckpoint> state_;
};

}  // namespace towline
