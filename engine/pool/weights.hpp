#pragma once

#include <filesystem>
#include <map>

#include <towline/engine/pool/options.hpp>
#include <towline/engine/pool/version_info.hpp>
#include <towline/engine/source.hpp>
#include <towline/storage/layout/recipe.hpp>

namespace towline {

/// One version in a pool. While this or one of its transfers lives, and its process stays in touch
/// with the directory, the nodes keep the version, even if it is removed.
/// Only Towline implements it, and a release may add to it.
class Weights : public Source {
 public:
  virtual const VersionInfo& info() const = 0;
  /// Unlike the number, it differs between versions even if the pool has been begun anew.
  virtual uint64_t id() const = 0;

  /// Reads the configuration and tokenizer files of the checkpoint that it was published from, and
  /// returns their contents by name. A version that was published from tensors has none.
  virtual std::map<std::string, std::string> files() const = 0;
  /// Reads that checkpoint's safetensors metadata.
  virtual std::map<std::string, std::string> metadata() const = 0;

  /// What `read` would move. Throws, naming the tensor, unless that fills each element of `wanted`
  /// exactly once. It is kept for later versions that have the same layout.
  virtual std::shared_ptr<const Plan> plan(const std::shared_ptr<const Layout>& wanted,
                                           const Recipes& recipes) const = 0;

  /// Fills each tensor of `into` as its recipe says, or else from its namesake. Only those bytes
  /// travel, from all the nodes that hold them. Throws as `plan` does.
  virtual Transfer read(TensorSet into, const Recipes& recipes, ReadOptions options) const = 0;
  Transfer read(TensorSet into, std::optional<Event> after) const final {
    return read(std::move(into), {}, {.after = std::move(after)});
  }
  Transfer read_parts(TensorSet into, const Recipes& recipes,
                      std::optional<Event> after) const final {
    return read(std::move(into), recipes, {.after = std::move(after)});
  }

  /// Reads the same into host memory, if it can from a reader that wanted those very bytes earlier,
  /// and serves them to later ones as they land. The pool client keeps that copy until its next
  /// `fan_out` of the name. Its agent must listen.
  virtual std::shared_ptr<const Source> fan_out(const Layout& wanted,
                                                const Recipes& recipes = {}) const = 0;

  /// Writes the version as `save_safetensors` does, with its metadata. A folder also gets its
  /// files, and the weights under the name that their loader looks for. It compares checksums, and
  /// holds a few tens of MiB at a time. If the disk lacks the room, it throws ResourceError and
  /// reads no tensor.
  virtual void save(const std::filesystem::path& path, const SaveOptions& options = {}) const = 0;

  /// Maps the one copy that a node on this host keeps for all who ask. A write copies the page for
  /// this process alone. The mapping outlasts the version and the node.
  virtual TensorSet map() const = 0;
};

}  // namespace towline
