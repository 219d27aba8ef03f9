#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <variant>

#include <towline/storage/layout/layout.hpp>

namespace towline {

/// Says where a shard lies in the whole tensor.
struct Position {
  Dims origin;
  /// The whole tensor's shape.
  Dims whole;

  /// Throws MismatchError unless a shard of `shape` fits there.
  void check(const Dims& shape) const;

  bool operator==(const Position&) const = default;
};

/// Maps tensor names to positions. A tensor with no entry is whole.
using Positions = std::unordered_map<std::string, Position>;

/// An excerpt is a source tensor, a block of one, or several excerpts joined. Negative dimensions
/// count from the last.
struct Excerpt {
  /// Keeps `length` indices from `start` on.
  struct Narrow {
    int64_t dim = 0;
    int64_t start = 0;
    int64_t length = 0;

    bool operator==(const Narrow&) const = default;
  };

  /// Keeps one rank's part, cut as `torch.chunk` cuts: the last ranks get less, or nothing. With
  /// `heads`, the dimension is that many equal heads, and no head is cut. Ranks that outnumber the
  /// heads share them, as they do a model's KV heads.
  struct Split {
    int64_t dim = 0;
    int64_t rank = 0;
    int64_t ranks = 1;
    std::optional<int64_t> heads = {};

    bool operator==(const Split&) const = default;
  };

  /// Keeps one index, and drops its dimension. A negative index counts from the last.
  struct Select {
    int64_t dim = 0;
    int64_t index = 0;

    bool operator==(const Select&) const = default;
  };

  /// Takes any view, as `as_strided` does. The offset and strides count the source's elements as
  /// they lie in memory, so the cut is right only for the source layout that it was made for.
  struct Strided {
    int64_t offset = 0;
    Dims shape = {};
    Dims strides = {};

    bool operator==(const Strided&) const = default;
  };

  using Cut = std::variant<Narrow, Split, Select, Strided>;

  std::string name = {};
  /// The cuts apply in order, each to the result of the one before.
  std::vector<Cut> cuts = {};

  /// An excerpt with `parts` has no name or cuts of its own. It is those parts joined along `dim`,
  /// as by `torch.cat`. With `stacks` they are joined along a new dimension there, as by
  /// `torch.stack`.
  std::vector<Excerpt> parts = {};
  int64_t dim = 0;
  bool stacks = false;

  /// Applies the cuts. Throws MismatchError or InvalidArgumentError for one that `whole` does not
  /// allow.
  View of(View whole) const;
  /// Returns the name of the first source tensor in the excerpt.
  const std::string& first_name() const { return parts.empty() ? name : parts[0].first_name(); }

  bool operator==(const Excerpt&) const = default;
};

/// A recipe makes a destination tensor from source tensors, by joining `parts` along `dim`.
struct Recipe {
  /// If there are no parts, the source's tensor of the same name is used.
  std::vector<Excerpt> parts = {};
  int64_t dim = 0;
  /// This is set if the destination is only a shard of the joined parts.
  std::optional<Position> position = {};

  bool operator==(const Recipe&) const = default;
};

/// Maps the destination's tensor names to recipes. Planning is quickest when they are in the
/// destination's order.
class Recipes {
 public:
  using Entry = std::pair<std::string, Recipe>;

  Recipes() = default;
  Recipes(std::initializer_list<Entry> entries);

  /// Returns the recipe for `name`, and first adds an empty one if there is none.
  Recipe& operator[](const std::string& name);
  /// Returns null if `name` has no recipe. It tries the entry at index `likely` first.
  const Entry* find(const std::string& name, size_t likely = SIZE_MAX) const;
  /// Returns the entries in the order in which they were added.
  const std::vector<Entry>& entries() const { return entries_; }

 private:
  std::vector<Entry> entries_;
  std::unordered_map<std::string, size_t> by_name_;
};

/// Returns the source tensor that the destination's `name` is made from, or the first of several.
/// Returns null if `source` lacks it.
const Layout::Entry* find_ingredient(const Layout& source, const std::string& name,
                                     const Recipes& recipes);

}  // namespace towline
