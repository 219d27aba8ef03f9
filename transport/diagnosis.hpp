#pragma once

#include <vector>

#include <towline/transport/options.hpp>

namespace towline {

/// One thing that has been found out about a host or a path. The words are for people.
struct Finding {
  enum class Verdict : uint8_t {
    kFine,
    kNote,     ///< It works, but could work better.
    kProblem,  ///< Something that is there, or was asked for, will not work.
  };

  Verdict verdict = Verdict::kFine;
  std::string topic;
  std::string what;
  /// Empty if there is nothing to do, or if `what` says it.
  std::string mend = {};
};

using Findings = std::vector<Finding>;

/// What an agent with these options would meet on this host. It opens every device, and for a
/// moment listens on loopback. What is wrong is returned, not thrown.
Findings diagnose_host(const AgentOptions& options = {});

/// Connects to an agent as one with these options would, and tries the path.
Findings diagnose_path(std::string_view address, const AgentOptions& options = {});

}  // namespace towline
