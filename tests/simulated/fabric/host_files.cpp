#include "simulated/fabric/host_files.hpp"

#include <algorithm>
#include <fstream>
#include <iomanip>

namespace towline::test::fabric {
namespace {

namespace fs = std::filesystem;

class TemporaryFolder {
 public:
  TemporaryFolder() {
    if (::mkdtemp(path_.data()) == nullptr) {
      throw std::system_error(errno, std::generic_category(), text("cannot make ", path_));
    }
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    if (::getpid() == owner_) fs::remove_all(path_, ignored);
  }

  fs::path make_subfolder() {
    const fs::path made = fs::path(path_) / text(++subfolders_);
    fs::create_directory(made);
    return made;
  }

 private:
  std::string path_ = fs::temp_directory_path() / "towline-fabric-XXXXXX";
  int owner_ = ::getpid();
  int subfolders_ = 0;
};

void write_line(const fs::path& file, const std::string& line) {
  fs::create_directories(file.parent_path());
  std::ofstream(file) << line << '\n';
}

void write_sysfs(const fs::path& root, Port& port) {
  const PortTable& table = port.table;
  const fs::path folder = root / "infiniband" / table.name;
  const fs::path device = root / "devices" / table.place.bus_id();
  const fs::path interface = device / "net" / text("enp", table.place.bus, "s0");
  fs::create_directories(folder);
  fs::create_directories(interface);
  fs::create_directory_symlink(device, folder / "device");
  if (table.bond_members > 1) {
    const fs::path bond = root / "virtual" / text("bond", table.rail);
    std::string members;
    for (int member = 0; member < table.bond_members; ++member) {
      members += text(member == 0 ? "" : " ", "enp", table.place.bus, "s0f", member);
    }
    write_line(bond / "bonding/slaves", members);
    write_line(bond / "bonding/mode", "802.3ad 4");
    fs::create_directory_symlink(bond, interface / "master");
  }
  if (table.traffic_class >= 0) {
    write_line(folder / "tc/1/traffic_class", text("Global tclass=", table.traffic_class));
  }
  folder.native().copy(port.ibdev_path, sizeof port.ibdev_path - 1);
}

/// Deals this process's real processors out to the sockets, so that binding a thread has an effect.
/// A socket that would be left with none gets one that does not exist.
void deal_processors(Host& host, int sockets) {
  cpu_set_t allowed;
  ::sched_getaffinity(::getpid(), sizeof allowed, &allowed);
  int dealt = 0;
  for (int processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (CPU_ISSET(processor, &allowed)) CPU_SET(processor, &host.processors.at(dealt++ % sockets));
  }
  if (dealt < sockets) CPU_SET(CPU_SETSIZE - 1, &host.processors[1]);
}

/// Writes hwloc's XML, version 2.
class TopologyWriter {
 public:
  TopologyWriter(const Host& host, int sockets) : host_(host), out_(host.topology_file) {
    cpu_set_t all;
    CPU_OR(&all, &host.processors.front(), &host.processors.back());
    out_ << "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<topology version=\"2.0\">\n";
    open("Machine", sets(0, all, (1 << sockets) - 1));
    for (int socket = 0; socket < sockets; ++socket) write_socket(socket);
    close(1);
    out_ << "</topology>\n";
  }

 private:
  static std::string sets(int index, const cpu_set_t& processors, int nodes) {
    std::string mask;
    for (int word = CPU_SETSIZE / 32 - 1; word >= 0; --word) {
      uint32_t bits = 0;
      for (int bit = 0; bit < 32; ++bit) bits |= CPU_ISSET(word * 32 + bit, &processors) << bit;
      if (bits != 0 || !mask.empty()) mask += text(mask.empty() ? "0x" : ",0x", std::hex, bits);
    }
    return text("os_index=\"", index, "\" cpuset=\"", mask, "\" complete_cpuset=\"", mask,
                "\" nodeset=\"0x", nodes, "\" complete_nodeset=\"0x", nodes, '"');
  }

  static std::string pci(const PciPlace& place, std::string_view type) {
    return text("pci_busid=\"", place.bus_id(), "\" pci_type=\"", type, " [0000:0000] 00\"");
  }

  void open(std::string_view type, const std::string& attributes) {
    out_ << "<object type=\"" << type << "\" " << attributes << ">\n";
  }

  void close(int objects) {
    for (; objects > 0; --objects) out_ << "</object>\n";
  }

  void write_socket(int socket) {
    const cpu_set_t& processors = host_.processors.at(socket);
    const int node = socket == host_.table.memory_socket ? 0 : 1;
    open("Package", sets(socket, processors, 1 << node));
    open("NUMANode", sets(node, processors, 1 << node));
    close(1);
    for (int processor = 0; processor < CPU_SETSIZE; ++processor) {
      if (!CPU_ISSET(processor, &processors)) continue;
      cpu_set_t one{};
      CPU_SET(processor, &one);
      open("PU", sets(processor, one, 1 << node));
      close(1);
    }
    // This maps each of the socket's switches to the lowest and the highest bus under it.
    std::map<int, std::pair<int, int>> switches;
    const auto note = [&](const PciPlace& place) {
      if (place.socket() != socket) return;
      auto& [low, high] = switches.try_emplace(place.pci_switch, place.bus, 0).first->second;
      low = std::min(low, place.bus);
      high = std::max(high, place.bus);
    };
    std::ranges::for_each(host_.table.gpus, note);
    std::ranges::for_each(host_.table.ports, note, &PortTable::place);
    for (const auto& [number, buses] : switches) write_switch(number, buses.first, buses.second);
    close(1);
  }

  void write_switch(int number, int low, int high) {
    const auto buses_from = [&](int first) {
      return text("bridge_pci=\"0000:[", std::hex, first, '-', high, "]\" ");
    };
    open("Bridge", text(R"(bridge_type="0-1" depth="0" )", buses_from(low - 1)));
    open("Bridge", text(R"(bridge_type="1-1" depth="1" )", buses_from(low),
                        pci({low - 1}, "0604 [1000:c030]")));
    for (const PortTable& port : host_.table.ports) {
      if (port.place.pci_switch != number) continue;
      open("PCIDev", pci(port.place, port.is_ethernet ? "0200 [15b3:1021]" : "0207 [15b3:1021]"));
      open("OSDev", text("name=\"", port.name, R"(" osdev_type="3")"));
      close(2);
    }
    for (const PciPlace& gpu : host_.table.gpus) {
      if (gpu.pci_switch != number) continue;
      open("PCIDev", pci(gpu, "0302 [10de:2330]"));
      close(1);
    }
    close(2);
  }

  const Host& host_;
  std::ofstream out_;
};

}  // namespace

void write_host_files(Host& host) {
  static TemporaryFolder folder;
  const fs::path root = folder.make_subfolder();
  int sockets = 1;
  for (Port& port : host.ports) {
    write_sysfs(root, port);
    sockets = std::max(sockets, port.table.place.socket() + 1);
  }
  deal_processors(host, sockets);
  host.topology_file = root / "topology.xml";
  const TopologyWriter writer(host, sockets);
}

}  // namespace towline::test::fabric
