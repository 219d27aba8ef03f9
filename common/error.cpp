#include <cerrno>
#include <new>

#include <towline/common/error.hpp>
#include <towline/common/system.hpp>

namespace towline {

Status::Status(Code code, std::string_view message) noexcept : code_(code) {
  try {
    message_ = std::make_shared<const std::string>(message);
  } catch (const std::exception&) {
    message_ = nullptr;
  }
}

const std::string& Status::message() const {
  // Both strings are short enough to need no allocation.
  static const std::string kNone;
  static const std::string kLost = "out of memory";
  return message_ ? *message_ : ok() ? kNone : kLost;
}

Status Status::current() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return {error.code(), error.what()};
  } catch (const std::bad_alloc&) {
    return {Code::kResource, "out of memory"};
  } catch (const std::exception& error) {
    return {Code::kInternal, error.what()};
  } catch (...) {
    return {Code::kInternal, "it threw what is not a std::exception"};
  }
}

Status Status::parse(std::string_view bytes) {
  if (bytes.empty() || bytes[0] == 0) return {Code::kFormat, "the peer failed without a reason"};
  Status parsed(static_cast<Code>(bytes[0]), printable(bytes.substr(1)));
  parsed.from_peer_ = true;
  return parsed;
}

void Status::check() const {
  switch (code_) {
    case Code::kOk:
      return;
    case Code::kInvalidArgument:
      throw InvalidArgumentError(message());
    case Code::kNotFound:
      throw NotFoundError(message());
    case Code::kMismatch:
      throw MismatchError(message());
    case Code::kAccess:
      throw AccessError(message());
    case Code::kConnection:
      throw ConnectionError(message());
    case Code::kTimeout:
      throw TimeoutError(message());
    case Code::kCancelled:
      throw CancelledError(message());
    case Code::kRevoked:
      throw RevokedError(message());
    case Code::kFormat:
      throw FormatError(message());
    case Code::kResource:
      throw ResourceError(message());
    case Code::kChecksum:
      throw ChecksumError(message());
    case Code::kRank:
      throw RankError(message());
    case Code::kIncomplete:
      throw IncompleteError(message());
    case Code::kInternal:
      break;
  }
  throw Error(Code::kInternal, message());
}

void throw_errno(int number, std::string_view action) {
  const std::string message = text(action, ": ", errno_text(number));
  if (number == ENOENT || number == ENOTDIR) throw NotFoundError(message);
  if (number == EACCES || number == EPERM) throw AccessError(message);
  throw ResourceError(message);
}

}  // namespace towline
