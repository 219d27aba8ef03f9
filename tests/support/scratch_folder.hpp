#pragma once

#include <filesystem>
#include <fstream>

#include <towline/common/random.hpp>

#include "support/expect.hpp"

namespace towline::test {

/// A new folder, which is removed with all that it holds.
class ScratchFolder {
 public:
  ScratchFolder() { std::filesystem::create_directories(path_); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }
  void put(const std::string& name, std::string_view contents) const {
    std::ofstream(path_ / name) << contents;
  }

 private:
  const std::filesystem::path path_ =
      text(::testing::TempDir(), "towline-", random_value<uint64_t>());
};

}  // namespace towline::test
