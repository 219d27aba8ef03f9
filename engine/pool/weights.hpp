#pragma once

#include <filesystem>
#include <map>

#include <towline/engine/pool/changes.hpp>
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
  /// Returns an id that differs between any two versions. The version number may repeat if the pool
  /// has been begun anew.
  virtual uint64_t id() const = 0;

  /// Reads the configuration and tokenizer files of the checkpoint that it was published from, and
  /// returns their contents by name. A version that was published from tensors has none.
  virtual std::map<std::string, std::string> files() const = 0;
  /// Reads that checkpoint's safetensors metadata.
  virtual std::map<std::string, std::string> metadata() const = 0;

  /// Returns the plan that `read` would run. Throws, naming the tensor, unless the plan fills each
  /// element of `wanted` exactly once. The plan is cached for later versions that have the same
  /// layout.
  virtual std::shared_ptr<const Plan> plan(const std::shared_ptr<const Layout>& wanted,
                                           const Recipes& recipes) const = 0;

  /// Fills each tensor of `into` as its recipe says, or else from the tensor of the same name. Only
  /// those bytes travel, from all the nodes that hold them. Throws as `plan` does.
  virtual Transfer read(TensorSet into, const Recipes& recipes, ReadOptions options) const = 0;
  Transfer read(TensorSet into, std::optional<Event> after) const final {
    return read(std::move(into), {}, {.after = std::move(after)});
  }
  Transfer read_parts(TensorSet into, const Recipes& recipes,
                      std::optional<Event> after) const final {
    return read(std::move(into), recipes, {.after = std::move(after)});
  }

  /// Throws as a read would if the directory says that some of the version has been lost. Like a
  /// read, it first waits for a node that may come back.
  virtual void check_not_lost() const = 0;

  /// Returns true if the version was published with `delta`.
  virtual bool has_changes() const = 0;
  /// Returns the bytes per second to expect of a dense read, from the kind of path to the nodes.
  virtual uint64_t nominal_rate() const = 0;
  /// Asks the nodes how this version differs from earlier ones. A query gets no answer if they do
  /// not know, or if reading its bytes at `rate` would be faster. `Reloader` does this by itself.
  virtual std::vector<ChangeAnswer> changes(std::span<const ChangeQuery> queries,
                                            uint64_t rate) const = 0;

  /// Reads `wanted` into host memory, and serves those bytes to later readers as they land. When it
  /// can, it reads from an earlier reader of the same bytes and not from the nodes. The pool client
  /// keeps the copy until its next `fan_out` of this name, and its agent must listen.
  virtual std::shared_ptr<const Source> fan_out(const Layout& wanted,
                                                const Recipes& recipes = {}) const = 0;

  /// Writes the version as `save_safetensors` does, with its metadata. A folder also gets its
  /// files, and the weights under the name that their loader looks for. It compares checksums, and
  /// holds a few tens of MiB at a time. If the disk lacks the room, it throws ResourceError and
  /// reads no tensor.
  virtual void save(const std::filesystem::path& path, const SaveOptions& options = {}) const = 0;

  /// Maps the version from a node on this host, which keeps one copy for all processes that ask. A
  /// write copies the page for this process alone. The mapping outlasts the version and the node.
  virtual TensorSet map() const = 0;
};

}  // namespace towline
