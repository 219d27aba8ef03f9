#include <iomanip>
#include <iostream>

#include <towline/engine/pool/pool.hpp>
#include <towline/storage/layout/safetensors.hpp>

#include "commands.hpp"
#include "json.hpp"
#include "meter.hpp"

namespace towline::cli {
namespace {

Json to_json(const VersionInfo& info) {
  return {{"name", info.name},         {"version", info.version},
          {"tensors", info.tensors},   {"nbytes", info.nbytes},
          {"replicas", info.replicas}, {"live_replicas", info.live_replicas}};
}

void print_json_list(const std::vector<VersionInfo>& infos) {
  Json list = Json::array();
  for (const VersionInfo& info : infos) list.push_back(to_json(info));
  print_json(list);
}

std::string summary(const VersionInfo& info) {
  return text(quote(info.name), " version ", info.version, " (", info.tensors,
              info.tensors == 1 ? " tensor, " : " tensors, ", format_bytes(info.nbytes), ")");
}

void report(const Arguments& arguments, std::string_view verb, const VersionInfo& info,
            const std::string& backend) {
  if (arguments.json) {
    Json fields = to_json(info);
    fields["backend"] = backend;
    print_json(fields);
  } else {
    std::cout << verb << ' ' << summary(info) << " over " << backend << '\n';
  }
}

/// The first column is flush left.
void print_table(const std::vector<std::vector<std::string>>& rows) {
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
  if (info.live_replicas == info.replicas) return std::to_string(info.replicas);
  return text(info.live_replicas == 0 ? "lost: " : "short: ", info.live_replicas, " of ",
              info.replicas);
}

void list_nodes(const Arguments& arguments) {
  Json list = Json::array();
  std::vector<std::vector<std::string>> rows{{"NODE", "USED", "CAPACITY"}};
  for (const auto& [address, capacity, used] : Pool(arguments.pool, arguments.agent).nodes()) {
    list.push_back({{"address", address}, {"used", used}, {"capacity", capacity}});
    rows.push_back({printable(address), format_bytes(used), format_bytes(capacity)});
  }
  arguments.json ? print_json(list) : print_table(rows);
}

VersionInfo send(const Pool& pool, const Checkpoint& checkpoint, const Arguments& arguments) {
  const Meter meter("pushing");
  return pool.publish(arguments.name, checkpoint,
                      {arguments.replicas, arguments.keep, true, meter.progress()});
}

TensorSet fetch(const Weights& weights) {
  const Meter meter("pulling");
  TensorSet tensors = TensorSet::allocate(pack_layout(weights.layout()));
  weights.read(tensors, {}, {.checksum = true, .progress = meter.progress()}).finish();
  return tensors;
}

void save(const TensorSet& tensors, const Arguments& arguments) {
  const Meter meter("saving");
  save_safetensors(tensors, arguments.path, arguments.max_shard_size, meter.progress().get());
}

}  // namespace

void push(const Arguments& arguments) {
  const Pool pool(arguments.pool, arguments.agent);
  const VersionInfo info = send(pool, Checkpoint(arguments.path), arguments);
  report(arguments, "pushed", info, pool.peer().backend());
}

void pull(const Arguments& arguments) {
  const Pool pool(arguments.pool, arguments.agent);
  const auto weights = pool.open(arguments.name, arguments.version);
  const std::string backend = pool.peer().backend();
  save(fetch(*weights), arguments);
  report(arguments, "pulled", weights->info(), backend);
}

void list(const Arguments& arguments) {
  if (arguments.nodes) {
    list_nodes(arguments);
    return;
  }
  const std::vector<VersionInfo> infos = Pool(arguments.pool, arguments.agent).list();
  if (arguments.json) {
    print_json_list(infos);
    return;
  }
  std::vector<std::vector<std::string>> rows{{"NAME", "VERSION", "TENSORS", "SIZE", "REPLICAS"}};
  for (const VersionInfo& info : infos) {
    rows.push_back({printable(info.name), std::to_string(info.version),
                    std::to_string(info.tensors), format_bytes(info.nbytes), replicas_of(info)});
  }
  print_table(rows);
}

void remove(const Arguments& arguments) {
  const std::vector<VersionInfo> infos =
      Pool(arguments.pool, arguments.agent).remove(arguments.name, arguments.version);
  if (arguments.json) {
    print_json_list(infos);
    return;
  }
  for (const VersionInfo& info : infos) std::cout << "removed " << summary(info) << '\n';
}

}  // namespace towline::cli
