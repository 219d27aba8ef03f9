#include <algorithm>
#include <iomanip>
#include <iostream>

#include <towline/engine/pool/pool.hpp>

#include "commands.hpp"
#include "json.hpp"

namespace towline::cli {
namespace {

using Row = std::vector<std::string>;

/// Prints the rows in aligned columns. The first column is flush left, and the rest flush right.
void print_table(const std::vector<Row>& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (size_t column = 0; column < row.size(); ++column)
      widths[column] = std::max(widths[column], row[column].size());
  }
  for (const auto& row : rows) {
    for (size_t column = 0; column < row.size(); ++column) {
      std::cout << (column == 0 ? "" : "  ") << (column == 0 ? std::left : std::right)
                << std::setw(static_cast<int>(widths[column])) << row[column];
    }
    std::cout << '\n';
  }
}

std::string replicas_of(const VersionInfo& info) {
  const char* where = info.durable ? " on disk" : "";
  if (info.live_replicas >= info.replicas) return text(info.live_replicas, where);
  return text(info.live_replicas == 0 ? "lost: " : "short: ", info.live_replicas, " of ",
              info.replicas, where);
}

std::string state_of(const NodeInfo& node) {
  if (node.draining) return "draining";
  return node.repairing > 0 ? text("copying ", format_bytes(node.repairing)) : "ok";
}

void list_nodes(const Arguments& arguments) {
  const std::vector<NodeInfo> nodes = Pool(arguments.pool, arguments.agent).nodes();
  std::vector<Row> rows{
      {"NODE", "USED", "RECLAIMABLE", "CAPACITY", "DISK USED", "DISK CAPACITY", "STATE"}};
  for (const NodeInfo& node : nodes) {
    rows.push_back({printable(node.address), format_bytes(node.used),
                    format_bytes(node.reclaimable), format_bytes(node.capacity),
                    format_bytes(node.disk_used), format_bytes(node.disk_capacity),
                    state_of(node)});
  }
  arguments.json ? print_json(nodes) : print_table(rows);
}

Row version_heading() { return {"NAME", "VERSION", "TENSORS", "SIZE", "REPLICAS"}; }

Row row_of(const VersionInfo& info) {
  return {printable(info.name), std::to_string(info.version), std::to_string(info.tensors),
          format_bytes(info.nbytes), replicas_of(info)};
}

void list_versions(const Arguments& arguments) {
  const std::vector<VersionInfo> infos = Pool(arguments.pool, arguments.agent).list();
  std::vector<Row> rows{version_heading()};
  for (const VersionInfo& info : infos) rows.push_back(row_of(info));
  arguments.json ? print_json(infos) : print_table(rows);
}

/// Returns the version's age in seconds. The age is never negative, even if the publisher's clock
/// is ahead of this host's.
std::optional<double> age_of(const VersionStatus& version) {
  if (!version.published) return std::nullopt;
  // One reading of the clock keeps the ages in the order of the publishes.
  static const auto kNow = std::chrono::system_clock::now();
  return std::max(to_seconds(kNow - *version.published), 0.0);
}

std::string format_age(std::optional<double> age) {
  if (!age) return "unknown";
  const auto seconds = static_cast<int64_t>(*age);
  for (const auto& [length, unit] : {std::pair(86'400, " d"), {3600, " h"}, {60, " min"}}) {
    if (seconds >= 2 * length) return text(seconds / length, unit);
  }
  return text(seconds, " s");
}

Json status_json(const VersionStatus& version) {
  Json fields = version.info;
  const std::optional<double> age = age_of(version);
  fields["age"] = age ? Json(*age) : Json();
  fields["pins"] = version.pins;
  return fields;
}

void print_statuses(const std::vector<VersionStatus>& versions) {
  std::vector<Row> rows{version_heading()};
  rows.back().insert(rows.back().end(), {"AGE", "PINS"});
  for (const VersionStatus& version : versions) {
    Row& row = rows.emplace_back(row_of(version.info));
    row.insert(row.end(), {format_age(age_of(version)), std::to_string(version.pins)});
  }
  print_table(rows);
}

void print_contents(const Weights& weights) {
  std::vector<Row> tags{{"TAG", "VALUE"}};
  for (const auto& [key, value] : weights.info().tags)
    tags.push_back({printable(key), printable(value)});
  std::vector<Row> files{{"FILE", "SIZE"}};
  for (const auto& [name, contents] : weights.files()) {
    files.push_back({printable(name), format_bytes(contents.size())});
  }
  std::vector<Row> tensors{{"TENSOR", "DTYPE", "SHAPE", "SIZE"}};
  for (const auto& [name, view] : weights.layout().entries()) {
    tensors.push_back({printable(name), std::string(view.dtype.name()), format_dims(view.shape),
                       format_bytes(view.numel() * view.dtype.size())});
  }
  std::cout << "\nVersion " << weights.info().version << " holds:\n";
  for (const std::vector<Row>* table : {&tags, &files, &tensors}) {
    if (table->size() == 1) continue;
    std::cout << '\n';
    print_table(*table);
  }
}

Json contents_json(const Weights& weights) {
  Json files = Json::array();
  for (const auto& [name, contents] : weights.files()) {
    files.push_back({{"name", name}, {"nbytes", contents.size()}});
  }
  Json layout = Json::array();
  for (const auto& [name, view] : weights.layout().entries()) {
    layout.push_back({{"name", name}, {"dtype", view.dtype.name()}, {"shape", view.shape}});
  }
  return {{"files", files}, {"metadata", weights.metadata()}, {"layout", layout}};
}

void show_name(const Arguments& arguments, const std::string& name) {
  const Pool pool(arguments.pool, arguments.agent);
  // The pins are counted before this command takes its own.
  const std::vector<VersionStatus> versions = pool.status(name);
  const uint64_t number = arguments.version.value_or(versions.back().info.version);
  const auto shown = std::ranges::find(
      versions, number, [](const VersionStatus& version) { return version.info.version; });
  // A version that is lost has no contents to show, but its row is still worth seeing.
  const bool lost = shown != versions.end() && shown->info.live_replicas == 0;
  const std::shared_ptr<const Weights> weights = lost ? nullptr : pool.open(name, number);
  if (!arguments.json) {
    print_statuses(versions);
    if (weights) print_contents(*weights);
    return;
  }
  Json list = Json::array();
  for (const VersionStatus& version : versions) {
    list.push_back(status_json(version));
    if (weights && version.info.version == number) list.back().update(contents_json(*weights));
  }
  print_json(list);
}

}  // namespace

void list(const Arguments& arguments) {
  if (arguments.nodes) {
    list_nodes(arguments);
  } else if (arguments.shown) {
    show_name(arguments, *arguments.shown);
  } else {
    list_versions(arguments);
  }
}

}  // namespace towline::cli
