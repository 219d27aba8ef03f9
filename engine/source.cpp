#include <towline/engine/source.hpp>
#include <towline/storage/layout/planner.hpp>

namespace towline {

Transfer Source::read_parts(TensorSet into, const Recipes& recipes,
                            std::optional<Event> after) const {
  if (!recipes.entries().empty()) {
    throw InvalidArgumentError(describe(), " can be read only as whole tensors");
  }
  return read(std::move(into), std::move(after));
}

Transfer LocalSource::read_parts(TensorSet into, const Recipes& recipes,
                                 std::optional<Event> after) const {
  return copier_.copy(plan_reshard(layout(), into.layout(), recipes), tensors_.memory(),
                      into.memory(), after);
}

}  // namespace towline
