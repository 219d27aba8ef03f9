#pragma once

#include <numeric>

#include <towline/transport/group.hpp>

#include "support/backend_test.hpp"

// These helpers are for groups whose ranks are threads.

namespace towline::test {

class Board final : public Rendezvous {
 public:
  void set(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex_);
    values_[key] = value;
  }

  std::optional<std::string> find(const std::string& key) override {
    const std::scoped_lock lock(mutex_);
    return values_.contains(key) ? std::optional(values_[key]) : std::nullopt;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
};

inline void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int index = 0; index < count; ++index) {
    threads.emplace_back([&, index] { EXPECT_EQ(attempt([&] { body(index); }).message(), ""); });
  }
}

class RanksTest : public BackendTest {
 protected:
  static void on_ranks(int size, const std::function<void(const Group&)>& body,
                       Duration timeout = 100s) {
    Board board;
    on_threads(size, [&](int rank) { body(Group(board, rank, size, {options(), timeout})); });
  }
};

inline std::span<int32_t> numbers(const TensorSet& tensors) {
  const std::span bytes = tensors.bytes("t0");
  return {reinterpret_cast<int32_t*>(bytes.data()), bytes.size() / sizeof(int32_t)};
}

/// Returns one int32 tensor "t0" that counts up from `first`.
inline TensorSet counting(int64_t count, int32_t first, Location location) {
  const TensorSet made =
      TensorSet::allocate(Layout({{"t0", View::contiguous(DType::named("int32"), {count})}}));
  std::iota(numbers(made).begin(), numbers(made).end(), first);
  return made.packed(location);
}

}  // namespace towline::test
