#include <nlohmann/json.hpp>

#include <towline/engine/pool/node/metrics.hpp>

namespace towline::pooling {
namespace {

/// Returns `name` quoted, and as valid UTF-8. Prometheus drops a whole scrape for one bad label.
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
  const auto counter = [&](std::string_view name, std::string_view help, uint64_t value) {
    declare(name, "counter", help);
    sample(name, value);
  };
  gauge("node_healthy", "0 while the node drains or cannot reach the directory, else 1.",
        node.health().ok() ? 1 : 0);
  gauge("node_capacity_bytes", "The most that the node may hold.", report.capacity);
  gauge("node_used_bytes", "The memory that a new version cannot have.", report.used);
  gauge("node_reclaimable_bytes", "The memory that is in use, and gives way to a new version.",
        report.reclaimable);
  gauge("node_disk_capacity_bytes", "The most that the data folder may hold.",
        report.disk_capacity);
  gauge("node_disk_used_bytes", "What the data folder holds.", report.disk_used);
  gauge("node_draining", "1 while the node drains, else 0.", report.draining ? 1 : 0);
  gauge("node_repairing_bytes", "What the node has yet to receive of the copies that it is making.",
        report.repairing);
  gauge("node_short_versions", "The versions that lack replicas, of those that this node repairs.",
        report.short_versions);
  gauge("node_damaged_versions", "The versions that have a damaged extent on this node's disk.",
        report.damaged_versions);
  counter("node_copied_bytes_total", "What the node has copied from other nodes.", report.copied);
  counter("node_served_from_disk_bytes_total", "What the node has served from its disk.",
          report.served_from_disk);
  counter("node_mended_extents_total", "The damaged extents that the node has taken from replicas.",
          report.mended_extents);

  // Names that are spelled alike once they are escaped must not make the same series twice.
  std::map<std::string, uint64_t> by_label;
  for (const auto& [name, bytes] : report.used_by_name) by_label[label_value(name)] += bytes;
  declare("node_name_bytes", "gauge", "What the node holds of each name's versions.");
  for (const auto& [label, bytes] : by_label)
    sample(text("node_name_bytes{name=", label, '}'), bytes);

  AgentStats::for_each(
      [&](std::string_view name, uint64_t count) {
        counter(text("agent_", name, "_total"), text("The ", name, " of the node's agent."), count);
      },
      report.stats);
  return page;
}

}  // namespace towline::pooling
