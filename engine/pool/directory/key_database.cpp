#include <fcntl.h>
#include <sqlite3.h>

#include <cstdio>

#include <towline/common/log.hpp>
#include <towline/engine/base/pool_format.hpp>
#include <towline/engine/pool/directory/key_database.hpp>

namespace towline::pooling {
namespace {

/// SQLite notices damage to its own structures, but not to the bytes in a row.
int64_t row_checksum(std::string_view key, std::string_view value) {
  return static_cast<int64_t>(digest_of(encode(key, value)));
}

std::string column_bytes(sqlite3_stmt* row, int column) {
  const auto* bytes = static_cast<const char*>(sqlite3_column_blob(row, column));
  return {bytes, bytes + sqlite3_column_bytes(row, column)};
}

}  // namespace

KeyDatabase::KeyDatabase(std::filesystem::path path)
    : path_(std::move(path)), database_(nullptr, sqlite3_close) {
  try {
    open();
  } catch (const FormatError& damage) {
    database_.reset();
    keys_.clear();
    const std::string aside = path_.native() + ".damaged";
    static_cast<void>(std::rename((path_.native() + "-wal").c_str(), (aside + "-wal").c_str()));
    if (std::rename(path_.c_str(), aside.c_str()) != 0) throw;
    warn(text(damage.what(), "; it is now ", quote(aside),
              ", and the nodes will announce the versions that they hold"));
    open();
  }
  count_file_ =
      Descriptor(::open((path_.native() + "-count").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  int32_t counted = 0;
  gone_back_ = ::pread(count_file_.get(), &counted, sizeof counted, 0) > 0 && counted > writes_;
}

void KeyDatabase::open() {
  sqlite3* opened = nullptr;
  const int result = sqlite3_open(path_.c_str(), &opened);
  database_.reset(opened);
  checked(result);
  // A commit is one sync of the log, which is written over from its start after each checkpoint.
  execute(
      "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
      "PRAGMA wal_autocheckpoint = 100;"
      "CREATE TABLE IF NOT EXISTS keys (key BLOB PRIMARY KEY, value BLOB, checksum INTEGER)");
  load();
  // This grows both files in advance, so that a version can still be removed when the disk is full.
  // If it is full already, the node starts without that.
  for (const char* step : {"REPLACE INTO keys VALUES ('', zeroblob(1 << 20), 0)",
                           "DELETE FROM keys WHERE key = ''", "PRAGMA wal_checkpoint(RESTART)"}) {
    sqlite3_exec(opened, step, nullptr, nullptr, nullptr);
  }
}

void KeyDatabase::load() {
  const Statement check = prepare("PRAGMA quick_check(1)");
  checked(sqlite3_step(check.get()));
  if (column_bytes(check.get(), 0) != "ok") checked(SQLITE_CORRUPT);
  const Statement count = prepare("PRAGMA user_version");
  checked(sqlite3_step(count.get()));
  writes_ = sqlite3_column_int(count.get(), 0);
  const Statement rows = prepare("SELECT key, value, checksum FROM keys WHERE length(key) > 0");
  while (checked(sqlite3_step(rows.get())) == SQLITE_ROW) {
    const auto [row, added] =
        keys_.emplace(column_bytes(rows.get(), 0), column_bytes(rows.get(), 1));
    if (sqlite3_column_int64(rows.get(), 2) != row_checksum(row->first, row->second)) {
      checked(SQLITE_CORRUPT);
    }
  }
}

void KeyDatabase::write(std::span<const KeyStore::KeyChange> changes) {
  const Statement put = prepare("REPLACE INTO keys VALUES (?, ?, ?)");
  const Statement erase = prepare("DELETE FROM keys WHERE key = ?");
  const int32_t next = writes_ == INT32_MAX ? 0 : writes_ + 1;
  execute("BEGIN");
  try {
    for (const auto& [key, lease, value] : changes) {
      sqlite3_stmt* step = value ? put.get() : erase.get();
      checked(sqlite3_bind_blob64(step, 1, key.data(), key.size(), SQLITE_STATIC));
      if (value) {
        checked(sqlite3_bind_blob64(step, 2, value->data(), value->size(), SQLITE_STATIC));
        checked(sqlite3_bind_int64(step, 3, row_checksum(key, *value)));
      }
      checked(sqlite3_step(step));
      checked(sqlite3_reset(step));
    }
    execute(text("PRAGMA user_version = ", next, "; COMMIT").c_str());
  } catch (...) {
    sqlite3_exec(database_.get(), "ROLLBACK", nullptr, nullptr, nullptr);
    throw;
  }
  writes_ = next;
  std::ignore = ::pwrite(count_file_.get(), &writes_, sizeof writes_, 0);
}

void KeyDatabase::execute(const char* sql) {
  checked(sqlite3_exec(database_.get(), sql, nullptr, nullptr, nullptr));
}

KeyDatabase::Statement KeyDatabase::prepare(const char* sql) {
  sqlite3_stmt* prepared = nullptr;
  checked(sqlite3_prepare_v2(database_.get(), sql, -1, &prepared, nullptr));
  return {prepared, sqlite3_finalize};
}

int KeyDatabase::checked(int result) {
  if (result == SQLITE_OK || result == SQLITE_ROW || result == SQLITE_DONE) return result;
  // The statements are sound, so one that SQLite rejects has met a damaged schema.
  if (result == SQLITE_CORRUPT || result == SQLITE_NOTADB || result == SQLITE_ERROR) {
    throw FormatError("the pool's directory in ", quote(path_.native()), " is damaged");
  }
  throw ResourceError("cannot keep the pool's directory in ", quote(path_.native()), ": ",
                      sqlite3_errstr(result));
}

}  // namespace towline::pooling
