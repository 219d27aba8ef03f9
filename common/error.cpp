#include <cerrno>
#include <new>

#include <towline/common/error.hpp>
#include <towline/common/system.hpp>

namespace towline {

Status Status::current() {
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
  return {static_cast<Code>(bytes[0]), printable(bytes.substr(1))};
}

Status Status::within(std::string_view context) const {
  return ok() ? *this : Status(code_, text(context, ": ", message_));
}

void Status::check() const {
  switch (code_) {
    case Code::kOk:
      return;
    case Code::kInvalidArgument:
      throw InvalidArgumentError(message_);
    case Code::kNotFound:
      throw NotFoundError(message_);
    case Code::kMismatch:
      throw MismatchError(message_);
    case Code::kAccess:
      throw AccessError(message_);
    case Code::kConnection:
      throw ConnectionError(message_);
    case Code::kTimeout:
      throw TimeoutError(message_);
    case Code::kCancelled:
      throw CancelledError(message_);
    case Code::kRevoked:
      throw RevokedError(message_);
    case Code::kFormat:
      throw FormatError(message_);
    case Code::kResource:
      throw ResourceError(message_);
    case Code::kChecksum:
      throw ChecksumError(message_);
    case Code::kRank:
      throw RankError(message_);
    case Code::kIncomplete:
      throw IncompleteError(message_);
    case Code::kInternal:
      break;
  }
  throw Error(Code::kInternal, message_);
}

void throw_errno(int number, std::string_view action) {
  const std::string message = text(action, ": ", errno_text(number));
  if (number == ENOENT || number == ENOTDIR) throw NotFoundError(message);
  if (number == EACCES || number == EPERM) throw AccessError(message);
  throw ResourceError(message);
}

}  // namespace towline
