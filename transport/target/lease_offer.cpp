#include <towline/transport/control/shared_buffers.hpp>
#include <towline/transport/target/lease_offer.hpp>

namespace towline {
namespace {

/// Returns true if the grant covers all of its device buffers. CUDA shares only whole buffers, so a
/// mapping of any other grant would show more than was granted.
bool fills_its_buffers(const GrantedMemory& granted) {
  const std::set<const Allocation*> whole = granted.whole_allocations();
  return std::ranges::all_of(granted.memory.spans(), [&](const Span& span) {
    return span.owner->device() == nullptr || whole.contains(span.owner.get());
  });
}

}  // namespace

LeaseOffer::LeaseOffer(Runtime& runtime, const std::string& backend, const Layout& layout,
                       const GrantedMemory& granted)
    : layout_(layout.serialize()) {
  Backend& exporter = runtime.backend(backend);
  const Memory& memory = granted.memory;
  std::string& obstacle = reachability_.obstacle;
  std::string& buffers = reachability_.buffers;
  reachability_.on_gpu = memory.on_device();
  if (memory.on_device()) {
    obstacle = attempt([&] {
                 runtime.reach(backend, memory);
                 exported = exporter.export_memory(granted);
               }).message();
  } else {
    exported = exporter.export_memory(granted);
  }
  if (exported && !exported->obstacle.empty()) {
    obstacle = std::move(exported->obstacle);
    exported.reset();
  }
  if (memory.on_device() && exporter.stays_on_one_host() && runtime.options().allows_ipc()) {
    reachability_.fetches_writes = granted.writable && memory.sole_device() != nullptr;
    if (runtime.options().gpu_path == "any_ipc" || fills_its_buffers(granted)) {
      buffers = SharedBuffers::describe(memory);
    } else if (!obstacle.empty()) {
      obstacle +=
          ", and CUDA IPC would show the rest of the grant's buffer (expose an arena, or set the "
          "owner's gpu_path to any_ipc)";
    }
  }
  if (!buffers.empty()) {
    for (const Span& span : memory.spans()) mappable.push_back(span.owner);
  }
}

uint64_t LeaseOffer::size() const {
  return layout_.size() + (exported ? exported->keys.size() : 0) + encode(reachability_).size() +
         kKiB;
}

LeaseReply LeaseOffer::reply(const ExposedGrant& grant) const {
  LeaseReply made{grant.id(), grant.writable(), layout_, {}, {}};
  if (exported) made.keys = exported->keys;
  if (reachability_.on_gpu || !exported) made.reachability.emplace(reachability_);
  return made;
}

}  // namespace towline
