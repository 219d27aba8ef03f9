#include <hwloc.h>

#include <towline/common/error.hpp>
#include <towline/common/units.hpp>
#include <towline/transport/backend/topology.hpp>

namespace towline {
namespace {

using Distance = Topology::Distance;
using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype([](auto* set) { hwloc_bitmap_free(set); })>;

hwloc_obj_t find_nic(hwloc_topology_t machine, std::string_view name) {
  hwloc_obj_t device = nullptr;
  while ((device = hwloc_get_next_osdev(machine, device)) != nullptr) {
    if (device->name != nullptr && name == device->name) break;
  }
  return device;
}

bool lies_under(hwloc_obj_t object, hwloc_obj_t ancestor) {
  while (object != nullptr && object != ancestor) object = object->parent;
  return object != nullptr;
}

/// Returns the distance from a NIC to something that is local to these NUMA nodes.
Distance node_distance(hwloc_topology_t machine, hwloc_obj_t nic, hwloc_const_nodeset_t nodes) {
  hwloc_obj_t home = hwloc_get_non_io_ancestor_obj(machine, nic);
  // A NIC that hangs off the whole of a machine with several nodes is near none of them.
  if (home->parent == nullptr && hwloc_bitmap_weight(home->nodeset) > 1) return Distance::kMachine;
  if (hwloc_bitmap_intersects(home->nodeset, nodes) != 0) return Distance::kNumaNode;
  hwloc_obj_t package = hwloc_get_ancestor_obj_by_type(machine, HWLOC_OBJ_PACKAGE, home);
  const bool shared = package != nullptr && hwloc_bitmap_intersects(package->nodeset, nodes) != 0;
  return shared ? Distance::kPackage : Distance::kMachine;
}

Distance distance_to(hwloc_topology_t machine, hwloc_obj_t nic, Topology::NumaNode number) {
  hwloc_obj_t node = hwloc_get_numanode_obj_by_os_index(machine, static_cast<unsigned>(number));
  return node == nullptr ? Distance::kMachine : node_distance(machine, nic, node->nodeset);
}

Distance distance_to(hwloc_topology_t machine, hwloc_obj_t nic, const Topology::PciDevice& place) {
  hwloc_obj_t device = hwloc_get_pcidev_by_busidstring(machine, place.bus_id.c_str());
  if (device == nullptr) return Distance::kMachine;
  for (hwloc_obj_t up = device; hwloc_obj_type_is_io(up->type) != 0; up = up->parent) {
    if (!lies_under(nic, up)) continue;
    const bool is_root = hwloc_obj_type_is_io(up->parent->type) == 0;
    return is_root ? Distance::kHostBridge : Distance::kPciSwitch;
  }
  return node_distance(machine, nic, hwloc_get_non_io_ancestor_obj(machine, device)->nodeset);
}

}  // namespace

Topology::Topology(const std::filesystem::path& recording) {
  hwloc_topology_t machine = nullptr;
  if (hwloc_topology_init(&machine) != 0) throw_errno(errno, "cannot start hwloc");
  machine_.reset(machine, hwloc_topology_destroy);
  hwloc_topology_set_io_types_filter(machine, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  hwloc_topology_set_flags(machine, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  // These would start GPU drivers, dial X displays, or move this thread from core to core.
  for (const char* probe : {"cuda", "gl", "levelzero", "nvml", "opencl", "rsmi", "x86"}) {
    hwloc_topology_set_components(machine, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, probe);
  }
  if ((!recording.empty() && hwloc_topology_set_xml(machine, recording.c_str()) != 0) ||
      hwloc_topology_load(machine) != 0) {
    throw ResourceError("cannot read the topology of ",
                        recording.empty() ? "this machine" : quote(recording.native()));
  }
}

size_t Topology::node_count() const {
  return hwloc_get_nbobjs_by_type(machine_.get(), HWLOC_OBJ_NUMANODE);
}

Distance Topology::distance(std::string_view nic, const MemoryPlace& place) const {
  hwloc_obj_t found = find_nic(machine_.get(), nic);
  if (found == nullptr) return Distance::kMachine;
  return std::visit([&](const auto& to) { return distance_to(machine_.get(), found, to); }, place);
}

void Topology::bind_thread_near(std::span<const std::string> nics) const {
  const Bitmap near(hwloc_bitmap_alloc());
  const Bitmap allowed(hwloc_bitmap_alloc());
  if (!near || !allowed) return;
  for (const std::string& name : nics) {
    hwloc_obj_t nic = find_nic(machine_.get(), name);
    if (nic == nullptr) return;
    hwloc_bitmap_or(near.get(), near.get(),
                    hwloc_get_non_io_ancestor_obj(machine_.get(), nic)->cpuset);
  }
  if (hwloc_get_cpubind(machine_.get(), allowed.get(), HWLOC_CPUBIND_THREAD) != 0) return;
  hwloc_bitmap_and(near.get(), near.get(), allowed.get());
  // This fails for an empty set, and the thread then stays where it may run.
  hwloc_set_cpubind(machine_.get(), near.get(), HWLOC_CPUBIND_THREAD);
}

std::vector<Topology::NumaNode> Topology::locate(const Memory& memory) const {
  constexpr uint64_t kSamples = 4;
  std::vector<NumaNode> places;
  const Bitmap nodes(hwloc_bitmap_alloc());
  Memory::Locator locator(memory);
  for (uint64_t sample = 0; nodes && memory.size() > 0 && sample < kSamples; ++sample) {
    // The odd step finds each node of memory whose small or huge pages are interleaved.
    const uint64_t step = align_down(memory.size() / kSamples, 8 * kMiB) + 2 * kMiB + 4 * kKiB;
    const std::byte* byte = locator.at(step * sample % memory.size()).data();
    if (hwloc_get_area_memlocation(machine_.get(), byte, 1, nodes.get(), HWLOC_MEMBIND_BYNODESET) ==
            0 &&
        hwloc_bitmap_weight(nodes.get()) == 1) {
      places.emplace_back(static_cast<NumaNode>(hwloc_bitmap_first(nodes.get())));
    }
  }
  return places;
}

}  // namespace towline
