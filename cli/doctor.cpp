#include <algorithm>
#include <array>
#include <iomanip>

#include <towline/common/error.hpp>
#include <towline/engine/pool/version_info.hpp>
#include <towline/transport/diagnosis.hpp>
#include <towline/transport/io/address.hpp>

#include "commands.hpp"
#include "json.hpp"

namespace towline::cli {
namespace {

const char* verdict_of(const Finding& finding) {
  return std::array{"ok", "note", "problem"}.at(static_cast<size_t>(finding.verdict));
}

void print_finding(const Finding& finding) {
  constexpr int kVerdictWidth = 9;
  constexpr int kTopicWidth = 15;
  std::cout << std::left << std::setw(kVerdictWidth) << verdict_of(finding)
            << std::setw(kTopicWidth) << finding.topic << printable(finding.what) << '\n';
  if (finding.mend.empty()) return;
  std::cout << std::string(kVerdictWidth + kTopicWidth, ' ') << "to mend: " << finding.mend << '\n';
}

}  // namespace

void doctor(const Arguments& arguments) {
  const std::string peer =
      arguments.peer ? Address::parse(*arguments.peer, kDefaultPoolPort).str() : "";
  AgentOptions options = arguments.agent;
  options.listen = AgentOptions().listen;
  Findings found = diagnose_host(options);
  if (!peer.empty()) std::ranges::move(diagnose_path(peer, options), std::back_inserter(found));

  Json list = Json::array();
  for (const Finding& finding : found) {
    if (!arguments.json) print_finding(finding);
    list.push_back({{"verdict", verdict_of(finding)},
                    {"topic", finding.topic},
                    {"what", finding.what},
                    {"mend", finding.mend}});
  }
  if (arguments.json) print_json(list);
  std::cout.flush();
  if (const auto problems =
          std::ranges::count(found, Finding::Verdict::kProblem, &Finding::verdict)) {
    throw ResourceError("found ", problems, problems == 1 ? " problem" : " problems");
  }
}

}  // namespace towline::cli
