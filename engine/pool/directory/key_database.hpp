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

/// An SQLite file that keeps an embedded directory's unleased keys through a restart. The node
/// opens it, and then `KeyTable` writes to it on whichever thread changes such a key. Only one
/// thread may use it at a time.
class KeyDatabase {
 public:
  /// Opens the file, or makes it. A file that is damaged is set aside with a warning, and an empty
  /// one takes its place, so that the nodes announce what they hold.
  explicit KeyDatabase(std::filesystem::path path);

  /// Returns the keys that the file held when it was opened. Later calls return nothing.
  std::map<std::string, std::string> take_keys() { return std::move(keys_); }

  /// Returns true if the file has lost its last writes. That can happen because SQLite silently
  /// drops the rest of a damaged log.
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
  /// The number of writes so far. It is stored in the database, and then in `count_file_`. So that
  /// file is ahead only if the database has lost writes.
  int32_t writes_ = 0;
  Descriptor count_file_;
  bool gone_back_ = false;
};

}  // namespace towline::pooling
