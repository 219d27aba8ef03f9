#include <algorithm>

#include <towline/engine/model/ledger.hpp>

namespace towline {

bool Ledger::layers_agree() const {
  return std::ranges::all_of(stamps_, [&](const LayerStamp& entry) {
    return entry.stamp && entry.stamp == stamps_[0].stamp;
  });
}

void Ledger::note_skipped(const std::vector<std::string>& patterns) {
  for (const std::string& pattern : verdict().ok() ? std::vector<std::string>() : patterns) {
    if (std::ranges::count(skipped_, pattern) > 0) continue;
    throw IncompleteError(verdict().message(), "; a load that skips ", quote(pattern),
                          " cannot mend that");
  }
  if (verdict().ok()) skipped_ = patterns;
}

std::vector<bool> Ledger::begin(const std::vector<std::string>& layers, const Stamp& next) {
  const bool resumes = !layers_agree();
  // A layer that the model has gained gets the other layers' stamp, so that a whole model stays
  // whole.
  std::optional<Stamp> for_new_layer;
  if (!resumes) for_new_layer = stamps_.empty() ? Stamp{number_} : stamps_[0].stamp;

  std::vector<LayerStamp> stamps;
  std::unordered_map<std::string, size_t> by_layer;
  std::vector<bool> outstanding;
  for (const std::string& layer : layers) {
    const auto known = by_layer_.find(layer);
    const auto stamp = known != by_layer_.end() ? stamps_[known->second].stamp : for_new_layer;
    by_layer.emplace(layer, stamps.size());
    stamps.push_back({layer, stamp});
    outstanding.push_back(!resumes || stamp != next);
  }
  // The new list may lack the layers that differ. The model must still count as torn until this
  // load has run, so the old verdict becomes a fault.
  const std::string torn = resumes && fault_.empty() ? verdict().message() : std::string();
  stamps_ = std::move(stamps);
  if (!torn.empty() && layers_agree()) fault_ = torn;
  by_layer_ = std::move(by_layer);
  verdict_.reset();
  return outstanding;
}

void Ledger::tear(const std::string& layer) {
  stamps_[by_layer_.at(layer)].stamp.reset();
  verdict_.reset();
}

void Ledger::fill(const std::string& layer, const Stamp& stamp) {
  stamps_[by_layer_.at(layer)].stamp = stamp;
  verdict_.reset();
}

void Ledger::set_fault(std::string why) {
  fault_ = std::move(why);
  verdict_.reset();
}

void Ledger::end_fault() { set_fault({}); }

void Ledger::reset(uint64_t number) {
  *this = {};
  number_ = number;
}

std::vector<LayerVersion> Ledger::versions() const {
  std::vector<LayerVersion> versions;
  versions.reserve(stamps_.size());
  for (const auto& [layer, stamp] : stamps_) {
    versions.emplace_back(layer, stamp ? std::optional(stamp->number) : std::nullopt);
  }
  return versions;
}

std::optional<uint64_t> Ledger::version() const {
  if (!fault_.empty() || !layers_agree()) return std::nullopt;
  return stamps_.empty() ? number_ : stamps_[0].stamp.value_or(Stamp()).number;
}

const Status& Ledger::verdict() const {
  return verdict_ ? *verdict_ : verdict_.emplace(make_verdict());
}

Status Ledger::make_verdict() const {
  if (!fault_.empty()) return {Code::kIncomplete, fault_};
  if (layers_agree()) return {};
  std::string summary;
  for (auto first = stamps_.begin(); first != stamps_.end();) {
    const std::optional<Stamp>& stamp = first->stamp;
    const auto past = std::find_if(first, stamps_.end(),
                                   [&](const LayerStamp& entry) { return entry.stamp != stamp; });
    summary += text(summary.empty() ? "" : ", ",
                    !stamp               ? "a mixture"
                    : stamp->number == 0 ? "the first values"
                                         : text("version ", stamp->number),
                    " in ", quote(first->layer),
                    past - first > 1 ? " to " + quote(std::prev(past)->layer) : "");
    first = past;
  }
  return {Code::kIncomplete,
          text("the model is half reloaded, with ", summary, " (reload again to resume)")};
}

}  // namespace towline
