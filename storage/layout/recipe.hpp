#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <variant>

#include <towline/storage/layout/layout.hpp>

namespace towline {

/// Where a shard lies in the tensor that it is a part of.
struct Position {
  Dims origin;
  /// The whole tensor's shape.
  Dims whole;

  /// Throws MismatchError unless a shard of `shape` fits there.
  void check(const Dims& shape) const;

  bool operator==(const Position&) const = default;
};

/// By name. A tensor with no entry is whole.
using Positions = std::unordered_map<std::string, Position>;

/// A source tensor, a block of it, or several such joined. Negative dimensions count from the last.
struct Excerpt {
  /// `length` indices from `start`.
  struct Narrow {
    int64_t dim = 0;
    int64_t start = 0;
    int64_t length = 0;

    bool operator==(const Narrow&) const = default;
  };

  /// One rank's part, cut as `torch.chunk` cuts: the last ranks get less, or nothing. With `heads`,
  /// the dimension is that many equal heads, and none is cut. Ranks that outnumber the heads share
  /// them, as they do a model's KV heads.
  struct Split {
    int64_t dim = 0;
    int64_t rank = 0;
    int64_t ranks = 1;
    std::optional<int64_t> heads = {};

    bool operator==(const Split&) const = default;
  };

  /// One index, without its dimension. A negative one counts from the last.
  struct Select {
    int64_t dim = 0;
    int64_t index = 0;

    bool operator==(const Select&) const = default;
  };

  /// Any view, as `as_strided` gives it. The offset and strides count the source's elements as they
  /// lie in memory, so it is right only for the source's layout that it was made for.
  struct Strided {
    int64_t offset = 0;
    Dims shape = {};
    Dims strides = {};

    bool operator==(const Strided&) const = default;
  };

  using Cut = std::variant<Narrow, Split, Select, Strided>;

  std::string name = {};
  /// Each applies to what those before it have left.
  std::vector<Cut> cuts = {};

  /// With any `parts`, it has no name or cuts of its own. It is those parts joined along `dim`, as
  /// by `torch.cat`; or with `stacks`, along a new dimension there, as by `torch.stack`.
  std::vector<Excerpt> parts = {};
  int64_t dim = 0;
  bool stacks = false;

  /// Applies the cuts. Throws MismatchError or InvalidArgumentError for one that `whole` does not
  /// allow.
  View of(View whole) const;
  /// The name of the first source tensor in it.
  const std::string& first_name() const { return parts.empty() ? name : parts[0].first_name(); }

  bool operator==(const Excerpt&) const = default;
};

/// How a destination tensor is made from a source's: `parts`, joined along `dim`.
struct Recipe {
  /// With none, the source's tensor of the same name.
  std::vector<Excerpt> parts = {};
  int64_t dim = 0;
  /// For a destination that is only a shard of the joined parts.
  std::optional<Position> position = {};

  bool operator==(const Recipe&) const = default;
};

/// By the destination's names. Planning is quickest when they are in the destination's order.
class Recipes {
 public:
  using Entry = std::pair<std::string, Recipe>;

  Recipes() = default;
  Recipes(std::initializer_list<Entry> entries);

  /// Adds an empty one if there is none.
  Recipe& operator[](const std::string& name);
  /// Null when there is none. It looks at the entry `likely` first.
  const Entry* find(const std::string& name, size_t likely = SIZE_MAX) const;
  /// In the order given.
  const std::vector<Entry>& entries() const { return entries_; }

 private:
  std::vector<Entry> entries_;
  std::unordered_map<std::string, size_t> by_name_;
};

/// The source tensor that the destination's `name` is made from, or the first of those. Null if
/// `source` lacks it.
const Layout::Entry* find_ingredient(const Layout& source, const std::string& name,
                                     const Recipes& recipes);

}  // namespace towline
