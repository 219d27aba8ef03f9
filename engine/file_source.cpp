#include <towline/engine/file_source.hpp>
#include <towline/storage/layout/planner.hpp>

namespace towline {

std::string FileSource::describe() const { return quote(checkpoint_.path().native()); }

Transfer FileSource::read_parts(TensorSet into, const Recipes& recipes,
                                std::optional<Event> after) const {
  Plan plan = plan_reshard(layout(), into.layout(), recipes);
  into.memory().note_write();
  return copier_.run(
      [this, plan = std::move(plan), memory = into.memory()] { checkpoint_.read(plan, memory); },
      into.memory(), after);
}

}  // namespace towline
