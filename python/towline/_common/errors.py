"""Defines Towline's errors. Each also inherits the built-in one that Python code would expect."""

import builtins


class Error(Exception):
    """The base of everything that Towline raises."""


class InvalidArgumentError(Error, ValueError):
    """The call is invalid, whatever the peer or the file holds."""


class NotFoundError(Error, KeyError):
    """The file, grant, tensor, name or version does not exist."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes.


class MismatchError(Error, ValueError):
    """Two sides disagree on a dtype, a shape or the wire version."""


class AccessError(Error, PermissionError):
    """The token is wrong, or the grant or file does not allow this."""


class ConnectionError(Error, builtins.ConnectionError):
    """The peer cannot be reached, went away or fell silent."""


class TimeoutError(Error, builtins.TimeoutError):
    """The caller's own time limit passed."""


class CancelledError(Error):
    """The caller cancelled the work, or closed what it ran on."""


class RevokedError(Error):
    """The owner withdrew the grant during the transfer."""


class FormatError(Error, ValueError):
    """A file or message is damaged."""


class ResourceError(Error):
    """Memory, disk, a port or a device is missing or used up."""


class ChecksumError(Error):
    """The bytes that landed are not the source's."""


class RankError(Error):
    """Another rank of the group raised an exception."""


class IncompleteError(Error):
    """The model cannot run, since a reload is under way or has failed halfway."""


# These are in the order of `Code` in common/error.hpp.
_BY_CODE = (
    Error,
    InvalidArgumentError,
    NotFoundError,
    MismatchError,
    AccessError,
    ConnectionError,
    TimeoutError,
    CancelledError,
    RevokedError,
    FormatError,
    ResourceError,
    Error,
    ChecksumError,
    RankError,
    IncompleteError,
)

for _type in _BY_CODE:
    _type.__module__ = "towline"


def for_code(code: int) -> type[Error]:
    return _BY_CODE[code] if code < len(_BY_CODE) else Error


def code_of(error: BaseException) -> int:
    """Returns the code of the error's kind. A foreign exception counts as an internal error."""
    kind = next((each for each in type(error).__mro__ if each in _BY_CODE), Error)
    return _BY_CODE.index(kind, 1)
