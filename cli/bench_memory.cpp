#include "bench_memory.hpp"

#include <towline/common/error.hpp>
#include <towline/common/parse.hpp>
#include <towline/storage/cuda/cuda.hpp>

namespace towline::cli {

std::vector<Device*> parse_gpus(const std::string& spelled) {
  std::vector<Device*> gpus;
  for (const std::string& item : split_list(spelled)) {
    if (const auto ordinal = to_number<int>(item)) {
      gpus.push_back(&cuda::device(*ordinal));
    } else if (item == "all") {
      // Asking for the first GPU gives the reason if there is none.
      for (int each = 0; each == 0 || each < cuda::device_count(); ++each) {
        gpus.push_back(&cuda::device(each));
      }
    } else {
      throw InvalidArgumentError("--gpu takes all, or numbers such as 0,1, not ", quote(spelled));
    }
  }
  return gpus;
}

BenchMemory::BenchMemory(int64_t rows, std::span<Device* const> gpus)
    : on_host_(TensorSet::allocate(
          Layout({{"", View::contiguous(DType::named("uint64"), {rows, kRowWords})}}))),
      tensors_(on_host_) {
  std::vector<Span> spans;
  const int64_t parts = std::ssize(gpus);
  for (int64_t part = 0; part < parts; ++part) {
    const int64_t count = rows * (part + 1) / parts - rows * part / parts;
    if (count == 0) continue;
    const auto whole = Allocation::create(count * kRowBytes, Location::on(gpus[part]));
    spans.push_back({whole->data(), whole->size(), whole});
  }
  if (!spans.empty()) tensors_ = TensorSet(on_host_.shared_layout(), Memory(std::move(spans)));
}

std::span<uint64_t> BenchMemory::words() const {
  const std::span bytes = on_host_.bytes("");
  return {reinterpret_cast<uint64_t*>(bytes.data()), bytes.size() / sizeof(uint64_t)};
}

void BenchMemory::upload() const {
  if (tensors_.memory().on_device()) on_host_.copy_to(tensors_);
}

void BenchMemory::download() const {
  if (tensors_.memory().on_device()) tensors_.copy_to(on_host_);
}

}  // namespace towline::cli
