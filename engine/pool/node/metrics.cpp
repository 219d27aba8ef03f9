#include <nlohmann/json.hpp>

#include <towline/engine/pool/node/metrics.hpp>

namespace towline::pooling {
namespace {

/// In quotes. Prometheus drops a whole scrape for one label that is not UTF-8.
std::string label_value(const std::string& name) {
  // With no control character left, JSON's escapes are the same as Prometheus's.
  return nlohmann::json(printable(name))
      .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

std::string format_metrics(const PoolNode& node) {
  const NodeReport report = node.report();
  std::string page;
  const auto declare = [&](std::string_view name, std::string_view type, std::string_view help) {
    page += text("# HELP towline_", name, ' ', help, "\n# TYPE towline_", name, ' ', type, '\n');
  };
  const auto sample = [&](std::string_view series, uint64_t value) {
    page += text("towline_", series, ' ', std::to_string(value), '\n');
  };
  const auto gauge = [&](std::string_view name, std::string_view help, uint64_t value) {
    declare(name, "gauge", help);
    sample(name, value);
  };
  gauge("node_healthy", "0 while the node drains or cannot reach the directory, else 1.",
        node.health().ok() ? 1 : 0);
  gauge("node_capacity_bytes", "The most that the node may hold.", report.capacity);
  gauge("node_used_bytes", "What the node holds.", report.used);

  // Names that are spelled alike once they are escaped must not make the same series twice.
  std::map<std::string, uint64_t> by_label;
  for (const auto& [name, bytes] : report.used_by_name) by_label[label_value(name)] += bytes;
  declare("node_name_bytes", "gauge", "What the node holds of each name's versions.");
  for (const auto& [label, bytes] : by_label)
    sample(text("node_name_bytes{name=", label, '}'), bytes);

  AgentStats::for_each(
      [&](std::string_view name, uint64_t count) {
        const std::string series = text("agent_", name, "_total");
        declare(series, "counter", text("The ", name, " of the node's agent."));
        sample(series, count);
      },
      report.stats);
  return page;
}

}  // namespace towline::pooling
