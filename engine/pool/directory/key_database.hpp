#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <span>

#include <towline/common/descriptor.hpp>
#include <towline/engine/pool/directory/key_store.hpp>

struct sqlite3;
struct sqlite3_stmt;

namespace towline::pooling {

/// The keys of an embedded directory that have no lease, in an SQLite file. One thread at a time.
class KeyDatabase {
 public:
  /// Opens the file, or makes it. One that is damaged is set aside with a warning, and an empty one
  /// takes its place, so that the nodes announce what they hold.
  explicit KeyDatabase(std::filesystem::path path);

  /// What the file held when it was opened. Only the first call has it.
  std::map<std::string, std::string> take_keys() { return std::move(keys_); }

  /// Whether it has lost its last writes. SQLite drops the rest of a damaged log in silence.
  bool has_gone_back() const { return gone_back_; }

  /// Makes all the changes or none, and returns once they are on disk.
  void write(std::span<const KeyStore::KeyChange> changes);

 private:
  using Statement = std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)>;

  void open();
  void load();
  void execute(const char* sql);
  Statement prepare(const char* sql);
  /// Throws unless SQLite's `result` is a success. Damage is a FormatError.
  int checked(int result);

  const std::filesystem::path path_;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> database_;
  std::map<std::string, std::string> keys_;
  /// The count of writes. The database has it, and so has a file beside that, which is written
  /// afterwards and so is never ahead.
  int32_t writes_ = 0;
  Descriptor count_file_;
  bool gone_back_ = false;
};

}  // namespace towline::pooling
