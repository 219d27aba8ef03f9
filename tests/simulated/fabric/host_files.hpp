#pragma once

#include "simulated/fabric/model.hpp"

// These functions show a modelled host in the ways that do not go through verbs. The model calls
// them under its lock, when a host is plugged in and at a reset.

namespace towline::test::fabric {

/// Writes the host's hwloc XML file and its ports' sysfs folders, and stores their paths in it.
/// The files lie in a temporary folder, which is removed when the process exits.
void write_host_files(Host& host);

/// Makes `getifaddrs` list an interface with that IPv4 address, after the real ones.
void add_interface(const std::string& name, uint32_t address, int prefix_length);
void forget_interfaces();

}  // namespace towline::test::fabric
