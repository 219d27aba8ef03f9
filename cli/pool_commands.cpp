#include <iostream>

#include <towline/engine/pool/pool.hpp>
#include <towline/transport/reader_token.hpp>

#include "commands.hpp"
#include "hub.hpp"
#include "json.hpp"
#include "progress_bar.hpp"

namespace towline::cli {
namespace {

std::string summary(const VersionInfo& info) {
  return text(quote(info.name), " version ", info.version, " (", info.tensors,
              info.tensors == 1 ? " tensor, " : " tensors, ", format_bytes(info.nbytes), ")");
}

void report(const Arguments& arguments, std::string_view verb, const VersionInfo& info,
            const std::string& backend) {
  if (arguments.json) {
    Json fields = info;
    fields["backend"] = backend;
    print_json(fields);
  } else {
    std::cout << verb << ' ' << summary(info) << " over " << backend << '\n';
  }
}

VersionInfo send(const Pool& pool, const Checkpoint& checkpoint, const Arguments& arguments) {
  const ProgressBar bar("pushing");
  return pool.publish(arguments.name, checkpoint,
                      {.replicas = arguments.replicas.value_or(1),
                       .keep = arguments.keep,
                       .checksum = true,
                       .progress = bar.progress(),
                       .durable = arguments.durable,
                       .spare_copy = !arguments.replicas});
}

void save(const Weights& weights, const Arguments& arguments) {
  const ProgressBar bar("pulling");
  weights.save(arguments.path, {arguments.max_shard_size, arguments.variant, bar.progress()});
}

}  // namespace

void push(const Arguments& arguments) {
  const Pool pool(arguments.pool, arguments.agent);
  const VersionInfo info = send(pool, open_checkpoint(arguments.path, arguments), arguments);
  report(arguments, "pushed", info, pool.peer().backend());
}

void pull(const Arguments& arguments) {
  const Pool pool(arguments.pool, arguments.agent);
  const auto weights = pool.open(arguments.name, arguments.version);
  const std::string backend = pool.peer().backend();
  save(*weights, arguments);
  report(arguments, "pulled", weights->info(), backend);
}

void remove(const Arguments& arguments) {
  const std::vector<VersionInfo> infos =
      Pool(arguments.pool, arguments.agent).remove(arguments.name, arguments.version);
  if (arguments.json) {
    print_json(infos);
    return;
  }
  for (const VersionInfo& info : infos) std::cout << "removed " << summary(info) << '\n';
}

void print_reader_token(const Arguments& arguments) {
  std::cout << reader_token(arguments.agent) << '\n';
}

}  // namespace towline::cli
