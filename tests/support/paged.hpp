#pragma once

#include <functional>

#include <towline/engine/kv/cache.hpp>

namespace towline::test {

/// The tensors of one rank's KV cache, of 32-bit words on the `test_device`. It finds a token by
/// its own arithmetic, and not by the planner's.
class Paged {
 public:
  struct Spec {
    std::string layout = "kpthd";
    int64_t layers = 3;
    int64_t pages = 24;
    int64_t page_size = 4;
    /// This is the number of heads in the whole model.
    int64_t heads = 4;
    int64_t head_size = 8;
    int64_t rank = 0;
    int64_t ranks = 1;
  };

  /// Some tokens of a request, in some layers.
  struct Stretch {
    Dims pages;
    int64_t start = 0;
    int64_t stop = 0;
    int64_t first_layer = 0;
    int64_t end_layer = INT64_MAX;
  };

  /// No word of a request has this value, or zero.
  static constexpr uint32_t kBlank = 2;

  /// Makes a cache in which every word is blank.
  explicit Paged(Spec spec);

  const Spec& spec() const { return spec_; }
  const TensorSet& tensors() const { return tensors_; }
  KvCacheOptions options() const;

  /// Gives each word a value that depends on the request and on its place in the whole model.
  void write(uint64_t request, const Stretch& stretch) const;
  /// Makes whole pages blank.
  void blank(const Dims& pages) const;

  /// Counts the words that are the request's, blank, zero, or anything else.
  struct Tally {
    uint64_t own = 0;
    uint64_t blank = 0;
    uint64_t zero = 0;
    uint64_t foreign = 0;
  };
  Tally tally(uint64_t request, const Stretch& stretch) const;
  bool holds(uint64_t request, const Stretch& stretch) const;
  bool is_blank(const Dims& pages) const;
  /// Returns true if the stretch holds the request, and all of the rest is blank.
  bool holds_only(uint64_t request, const Stretch& stretch) const;

 private:
  template <class Visit>
  void each_word(const TensorSet& host, uint64_t request, const Stretch& stretch,
                 Visit visit) const;
  void change(const std::function<void(const TensorSet& host)>& edit) const;
  Stretch whole(Dims pages) const;

  Spec spec_;
  int64_t own_heads_;
  TensorSet tensors_;
};

}  // namespace towline::test
