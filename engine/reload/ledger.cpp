#include <algorithm>

#include <towline/engine/reload/ledger.hpp>

namespace towline {

bool Ledger::is_whole() const {
  return std::ranges::all_of(
      lines_, [&](const Line& line) { return line.number && line.id == lines_[0].id; });
}

std::vector<Layer> Ledger::outstanding(std::vector<Layer> layers, const Weights& weights) {
  const std::scoped_lock lock(mutex_);
  const bool resumes = !is_whole();
  std::vector<Line> lines;
  std::unordered_map<std::string, size_t> by_layer;
  for (const Layer& layer : layers) {
    // A layer that the model has gained is taken to be like the first, so that it stays as whole as
    // it was.
    const auto known = by_layer_.find(layer.name);
    Line line = known != by_layer_.end() ? lines_[known->second]
                : lines_.empty()         ? Line()
                : resumes                ? Line{{}, std::nullopt}
                                         : lines_[0];
    line.layer = layer.name;
    by_layer.emplace(layer.name, lines.size());
    lines.push_back(std::move(line));
  }
  lines_ = std::move(lines);
  by_layer_ = std::move(by_layer);
  std::erase_if(layers, [&](const Layer& layer) {
    const Line& line = lines_[by_layer_.at(layer.name)];
    return resumes && line.number && line.id == weights.id();
  });
  return layers;
}

void Ledger::begin(uint64_t expected) {
  const std::scoped_lock lock(mutex_);
  progress_ = {.bytes_expected = expected};
}

void Ledger::add_loaded(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  progress_.bytes_loaded += bytes;
}

void Ledger::set_held(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  progress_.bytes_held = bytes;
  progress_.peak_bytes_held = std::max(progress_.peak_bytes_held, bytes);
}

void Ledger::tear(const std::string& layer) {
  const std::scoped_lock lock(mutex_);
  lines_[by_layer_.at(layer)] = {layer, std::nullopt};
}

void Ledger::fill(const std::string& layer, const Weights& weights) {
  const std::scoped_lock lock(mutex_);
  lines_[by_layer_.at(layer)] = {layer, weights.info().version, weights.id()};
}

void Ledger::set_finishing(bool finishing) {
  const std::scoped_lock lock(mutex_);
  finishing_ = finishing;
}

ReloadProgress Ledger::progress() const {
  const std::scoped_lock lock(mutex_);
  return progress_;
}

std::vector<LayerVersion> Ledger::versions() const {
  const std::scoped_lock lock(mutex_);
  std::vector<LayerVersion> versions;
  versions.reserve(lines_.size());
  for (const Line& line : lines_) versions.emplace_back(line.layer, line.number);
  return versions;
}

std::optional<uint64_t> Ledger::version() const {
  const std::scoped_lock lock(mutex_);
  if (lines_.empty()) return 0;
  return is_whole() && !finishing_ ? lines_[0].number : std::nullopt;
}

Status Ledger::verdict() const {
  const std::scoped_lock lock(mutex_);
  if (finishing_) {
    return {Code::kIncomplete,
            "the model has its new weights, but not the rest of its new state "
            "(reload again)"};
  }
  if (is_whole()) return {};
  std::string said;
  for (auto first = lines_.begin(); first != lines_.end();) {
    const auto past = std::find_if(first, lines_.end(), [&](const Line& line) {
      return line.number != first->number || line.id != first->id;
    });
    const std::optional<uint64_t> number = first->number;
    said += text(said.empty() ? "" : ", ",
                 !number       ? "a mixture"
                 : number == 0 ? "the first values"
                               : text("version ", *number),
                 " in ", quote(first->layer),
                 past - first > 1 ? " to " + quote(std::prev(past)->layer) : "");
    first = past;
  }
  return {Code::kIncomplete,
          text("the model is half reloaded, with ", said, " (reload again to resume)")};
}

}  // namespace towline
