#pragma once

namespace towline::python {

/// Constructing one turns the debug log on or off, to follow the level of the logger "towline".
/// `logging` has no hook for a change of level, so the bindings in transport.cpp construct one at
/// the start of a call, on the calling thread and with the GIL held. It costs two attribute reads.
struct FollowLogLevel {
  FollowLogLevel();
};

}  // namespace towline::python
