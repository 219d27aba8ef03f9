#include <array>

#include <towline/transport/catalog.hpp>
#include <towline/transport/shm/backend.hpp>
#include <towline/transport/tcp/backend.hpp>
#include <towline/transport/ucx/backend.hpp>
#include <towline/transport/verbs/backend.hpp>

namespace towline {

std::span<const CatalogRow> backend_catalog() {
  static constexpr auto kRows = std::to_array<CatalogRow>({
      {"shm", shm::make_backend, shm::examine},
      {"verbs", verbs::make_backend, verbs::examine},
      {"tcp", tcp::make_backend, nullptr},
      {"ucx", ucx::make_backend, ucx::examine, false},
  });
  return kRows;
}

}  // namespace towline
