#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <array>
#include <climits>
#include <fstream>

#include <towline/common/file.hpp>
#include <towline/common/log.hpp>
#include <towline/common/parse.hpp>
#include <towline/common/system.hpp>
#include <towline/engine/pool/node/data_folder.hpp>
#include <towline/transport/io/address.hpp>

namespace towline::pooling {
namespace {

constexpr const char* kSharesFolder = "shares";
constexpr const char* kServedFolder = "served";

void check_folder_format(const std::filesystem::path& file) {
  constexpr std::string_view kHeading = "towline data folder ";
  const InputFile opened(file);
  const std::string line(trim(opened.read(0, std::min<uint64_t>(opened.size(), 100))));
  const auto format =
      line.starts_with(kHeading) ? to_number<int>(line.substr(kHeading.size())) : std::nullopt;
  if (!format)
    throw FormatError(quote(file.native()), " is not the `format` file of a data folder");
  if (*format != DataFolder::kFolderFormat) {
    throw MismatchError("the data folder ", quote(file.parent_path().native()), " is of version ",
                        *format, " and this Towline's is ", DataFolder::kFolderFormat,
                        " (run the Towline that wrote it, or give another --data-dir)");
  }
}

Descriptor open_and_lock(const std::filesystem::path& folder) {
  make_folder(folder.parent_path());
  // The folder holds weights, so only its owner may look in.
  ::mkdir(folder.c_str(), 0700);
  Descriptor lock(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock || ::flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    const int reason = errno;
    if (reason == EWOULDBLOCK) {
      throw ResourceError("the data folder ", quote(folder.native()),
                          " is in use by another node (stop that ",
                          "one, or give this one its own --listen and --data-dir)");
    }
    throw_errno(reason, text("cannot use ", quote(folder.native()), " as a data folder"));
  }
  if (::access((folder / "format").c_str(), F_OK) != 0) {
    OutputFile format(folder / "format", 0600);
    format.write(text("towline data folder ", DataFolder::kFolderFormat, '\n'));
    format.commit();
  }
  check_folder_format(folder / "format");
  for (const char* inner : {kSharesFolder, kServedFolder}) make_folder(folder / inner);
  sync_folder(folder);
  sync_folder(folder / "..");
  return lock;
}

/// Returns half of the disk space that is free or taken by shares. Shares count, so that the result
/// is the same after a restart.
uint64_t half_the_room(const std::filesystem::path& shares) {
  uint64_t room = free_disk_space(shares).value_or(UINT64_MAX / 2);
  for (const std::string& name : list_folder(shares)) {
    if (struct stat status{}; ::stat((shares / name).c_str(), &status) == 0) room += status.st_size;
  }
  return room / 2;
}

}  // namespace

std::filesystem::path DataFolder::default_path(const std::string& listen) {
  Address address = Address::parse(listen, 0);
  if (address.port == 0) return {};
  // A wildcard address is replaced by the host's name, because machines may share a home folder.
  if (std::array<char, HOST_NAME_MAX + 1> name{};
      (address.host == "0.0.0.0" || address.host == "::") &&
      ::gethostname(name.data(), HOST_NAME_MAX) == 0) {
    address.host = name.data();
  }
  std::filesystem::path state = environment("XDG_STATE_HOME");
  if (!state.is_absolute()) state = std::filesystem::path(environment("HOME")) / ".local/state";
  if (!state.is_absolute()) {
    throw InvalidArgumentError(
        "the node has nowhere to keep its data: neither XDG_STATE_HOME nor HOME is ",
        "set (give --data-dir a path, or `none`)");
  }
  std::ranges::replace(address.host, '/', '_');
  return state / "towline" / text(address.host, '-', address.port);
}

DataFolder::DataFolder(const std::filesystem::path& path, std::optional<uint64_t> capacity,
                       uint64_t memory_capacity)
    : path_(std::filesystem::absolute(path)),
      lock_(open_and_lock(path_)),
      has_given_capacity_(capacity.has_value()),
      quota_(
          Quota::Medium::kDisk,
          capacity ? *capacity : std::min(memory_capacity, half_the_room(path_ / kSharesFolder))) {}

QuotaUsage DataFolder::room() const {
  QuotaUsage room = quota_.room();
  if (const auto free = free_disk_space(path_))
    room.capacity = std::min(room.capacity, room.used + *free);
  return room;
}

void DataFolder::open_shares(
    const std::function<void(ShareFileHeader, std::shared_ptr<ShareFile>)>& visit) {
  for (const std::string& name : list_folder(path_ / kSharesFolder)) {
    const std::filesystem::path path = path_ / kSharesFolder / name;
    if (name.ends_with(ShareFile::kPartSuffix)) ::unlink(path.c_str());
    if (!name.ends_with(ShareFile::kSuffix)) continue;
    try {
      ShareFileHeader header;
      auto file = std::make_shared<ShareFile>(path, header, quota_);
      visit(std::move(header), std::move(file));
    } catch (const FormatError& damage) {
      const std::string aside = path.native() + ".damaged";
      static_cast<void>(::rename(path.c_str(), aside.c_str()));
      warn(text(damage.what(), "; it is now ", quote(aside), ", which can be deleted"));
    }
  }
}

std::shared_ptr<ShareFile> DataFolder::create_share(ShareFileHeader header,
                                                    Quota::ChargePtr charge) const {
  header.record.shares.clear();
  return std::make_shared<ShareFile>(path_ / kSharesFolder, header, std::move(charge));
}

uint64_t DataFolder::served_number(ContentId content) const {
  std::string digits;
  std::ifstream(path_ / kServedFolder / hex(content)) >> digits;
  return to_number<uint64_t>(digits).value_or(0);
}

void DataFolder::note_served(ContentId content, uint64_t number) const {
  if (served_number(content) == number) return;
  OutputFile note(path_ / kServedFolder / hex(content), 0600);
  note.write(text(number, '\n'));
  note.commit();
}

}  // namespace towline::pooling
