#include <towline/engine/pool/directory/keys.hpp>

namespace towline::pooling::keys {

std::string folder(std::string_view name) {
  std::string escaped;
  for (const char character : name) {
    escaped += character == '/' ? "%2F" : character == '%' ? "%25" : std::string(1, character);
  }
  return escaped + '/';
}

Epoch epoch_in(const Found& found) {
  if (const int format = found.empty() ? kFormat : decode<FormatHeader>(found[0].value).format;
      format < 2 || format > kFormat) {
    throw MismatchError("the pool's directory is of version ", format, " and this side's is ",
                        int{kFormat},
                        " (run the Towline that began it, or use another FOLDER in etcd)");
  }
  return Epoch{number_in(found)};
}

Transaction& Transaction::guard(std::string key, KeyStore::Revision revision) {
  guards_.push_back({std::move(key), revision});
  return *this;
}

Transaction& Transaction::put(const std::string& key, std::string value) {
  changes_[key] = std::move(value);
  return *this;
}

Transaction& Transaction::put_history(std::string_view name, const VersionNumbers& numbers,
                                      KeyStore::Revision seen) {
  return guard(history(name), seen).put(history(name), encode_value(numbers));
}

Transaction& Transaction::list(const VersionRecord& record) {
  mark_changed(record.content);
  put(listed(record.content), encode_value(record.info.version));
  return put(version(record.info.name, record.info.version), record.serialize());
}

Transaction& Transaction::unlist(const KeyStore::Item& item, Epoch epoch) {
  const VersionRecord record = VersionRecord::parse(item.value);
  const ContentId content = record.content;
  // Without this mark, the version's holders would think that this epoch had never heard of it, and
  // would list it again.
  if (record.epoch != epoch) put(announced(content), empty_value());
  mark_changed(content);
  changes_[item.key] = changes_[listed(content)] = std::nullopt;
  return guard(item.key, item.revision);
}

void Transaction::mark_changed(ContentId content) {
  put(kChanged + hex(content).substr(0, 2), encode_value(bucket_of(content)));
}

std::optional<KeyStore::Revision> Transaction::write(KeyStore& store) const {
  std::vector<KeyStore::KeyChange> changes;
  changes.reserve(changes_.size());
  for (const auto& [key, value] : changes_) changes.push_back({.key = key, .value = value});
  return store.write(guards_, changes);
}

}  // namespace towline::pooling::keys
