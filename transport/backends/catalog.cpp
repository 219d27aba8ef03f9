#include <array>

#include <towline/transport/backends/catalog.hpp>
#include <towline/transport/backends/factories.hpp>

namespace towline {

std::span<const CatalogRow> backend_catalog() {
  static constexpr auto kRows = std::to_array<CatalogRow>({
      {"shm", shm::make_backend, shm::check_host},
      {"verbs", verbs::make_backend, verbs::check_host, true, true},
      {"tcp", tcp::make_backend, nullptr},
      {"ucx", ucx::make_backend, ucx::check_host, false},
      {"libfabric", libfabric::make_backend, libfabric::check_host, false},
  });
  return kRows;
}

}  // namespace towline
