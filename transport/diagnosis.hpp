#pragma once

#include <vector>

#include <towline/transport/options.hpp>

namespace towline {

/// A finding is one fact about a host or a path. Its text is meant for people, and not for parsing.
struct Finding {
  enum class Verdict : uint8_t {
    kFine,
    kNote,     ///< The thing works, but could work better.
    kProblem,  ///< Something that is present, or was asked for, will not work.
  };

  Verdict verdict = Verdict::kFine;
  std::string topic;
  std::string what;
  /// The remedy. It is empty if there is nothing to do, or if `what` already gives the remedy.
  std::string mend = {};
};

using Findings = std::vector<Finding>;

/// Reports what an agent with these options would meet on this host. It opens every device, and
/// listens on loopback for a moment. Problems are returned as findings, and are not thrown.
Findings diagnose_host(const AgentOptions& options = {});

/// Connects to the agent at `address` with these options, and tests the path to it.
Findings diagnose_path(std::string_view address, const AgentOptions& options = {});

}  // namespace towline
