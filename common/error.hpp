#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

#include <towline/common/text.hpp>

namespace towline {

/// The kinds of failure. The values cross the wire, so new ones may only be appended.
enum class Code : uint8_t {
  kOk,
  kInvalidArgument,
  kNotFound,
  kMismatch,
  kAccess,
  kConnection,
  kTimeout,
  kCancelled,
  kRevoked,
  kFormat,
  kResource,
  kInternal,
  kChecksum,
  kRank,
  kIncomplete,
};

/// The base of everything that Towline throws.
class Error : public std::runtime_error {
 public:
  Error(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  Code code() const { return code_; }

 private:
  Code code_;
};

template <Code kCode>
class ErrorOf : public Error {
 public:
  /// The message is `text(parts...)`.
  template <class... Parts>
  explicit ErrorOf(std::string_view first, const Parts&... rest)
      : Error(kCode, text(first, rest...)) {}
};

/// The call cannot be right, whatever the peer or the file holds.
using InvalidArgumentError = ErrorOf<Code::kInvalidArgument>;
/// The file, grant, tensor, name or version does not exist.
using NotFoundError = ErrorOf<Code::kNotFound>;
/// Two sides disagree on a dtype, a shape or the wire version.
using MismatchError = ErrorOf<Code::kMismatch>;
/// The token is wrong, or the grant or file does not allow this.
using AccessError = ErrorOf<Code::kAccess>;
/// The peer cannot be reached, went away or fell silent.
using ConnectionError = ErrorOf<Code::kConnection>;
/// The caller's own time limit passed.
using TimeoutError = ErrorOf<Code::kTimeout>;
/// The caller cancelled the work, or closed what it ran on.
using CancelledError = ErrorOf<Code::kCancelled>;
/// The owner withdrew the grant during the transfer.
using RevokedError = ErrorOf<Code::kRevoked>;
/// A file or message is damaged.
using FormatError = ErrorOf<Code::kFormat>;
/// Memory, disk, a port or a device is missing or used up.
using ResourceError = ErrorOf<Code::kResource>;
/// The bytes that landed are not the source's.
using ChecksumError = ErrorOf<Code::kChecksum>;
/// Another rank of the group threw.
using RankError = ErrorOf<Code::kRank>;
/// The model cannot run, since a reload is under way or has failed halfway.
using IncompleteError = ErrorOf<Code::kIncomplete>;

/// An outcome as a value, for the data path and for crossing threads. Making or copying one never
/// throws, so a failure can be passed on when no memory is left. A message that cannot be stored
/// becomes "out of memory".
class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(Code code, std::string_view message) noexcept;

  /// The message is `text(parts...)`.
  template <class... Parts>
  static Status of(Code code, const Parts&... parts) noexcept try {
    return {code, text(parts...)};
  } catch (const std::exception&) {
    Status bare;
    bare.code_ = code;
    return bare;
  }

  /// Returns the exception that is being handled, as a status. Call it only in a `catch` block.
  static Status current() noexcept;

  /// On the wire, a status is its code followed by its message. A status from `parse` is never ok,
  /// and its message is printable.
  std::string serialize() const { return static_cast<char>(code_) + message(); }
  static Status parse(std::string_view bytes);

  bool ok() const { return code_ == Code::kOk; }
  Code code() const { return code_; }
  const std::string& message() const;
  /// True if another process sent this status. A shortage of memory, say, is then the peer's and
  /// not this process's.
  bool from_peer() const { return from_peer_; }

  /// Returns the same failure with `text(context...)` before its message. If there is no memory for
  /// that, the message is unchanged.
  template <class... Parts>
  Status within(const Parts&... context) const noexcept {
    if (ok()) return *this;
    Status led = of(code_, context..., ": ", message());
    led.from_peer_ = from_peer_;
    return led.message_ ? led : *this;
  }

  /// Throws the error type that belongs to the code, unless the status is ok.
  void check() const;

 private:
  Code code_ = Code::kOk;
  bool from_peer_ = false;
  std::shared_ptr<const std::string> message_;
};

/// The base of an exception that an InterruptScope throws only once, and that therefore must not be
/// lost.
class Interruption {
 public:
  virtual ~Interruption() = default;
  /// Code that catches the interruption calls this. The scope then throws it again at its next
  /// check, or else after the interrupted call.
  virtual void postpone() const = 0;
};

/// Runs `body`, and returns what it threw as a value.
template <class Body>
Status attempt(Body&& body) {
  try {
    body();
    return {};
  } catch (const Interruption& interruption) {
    interruption.postpone();
    return {Code::kCancelled, "interrupted"};
  } catch (const std::exception&) {
    return Status::current();
  }
}

/// Throws the error that fits `errno`: "<action>: <reason>".
[[noreturn]] void throw_errno(int number, std::string_view action);

}  // namespace towline
