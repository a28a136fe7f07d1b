#include "runtime/script.hpp"

#include <algorithm>
#include <utility>

namespace hocket {
namespace {

constexpr std::uint64_t kLineBytes = 128;  // a plan may depend on where in a cache's line an array starts

bool holds(const Array& source, const Array& view) {
  const Array::Bounds outer = source.bounds();
  const Array::Bounds inner = view.bounds();
  return source.device == view.device && outer.begin <= inner.begin && inner.end <= outer.end;
}

}  // namespace

void add_layouts(Key& key, std::span<const Array> given) {
  for (const Array& array : given) {
    key.add_to_key(array.device);
    key.add_to_key(static_cast<std::int64_t>(array.address % kLineBytes));
    key.add_to_key(std::ssize(array.axes));
    for (const auto [extent, stride] : array.axes) {
      key.add_to_key(extent);
      key.add_to_key(stride);
    }
  }
  for (int i = 1; i < std::ssize(given); ++i) {
    const Array::Bounds bounds = given[i].bounds();
    for (int j = 0; j < i; ++j) {
      if (hk_bounds_meet(bounds, given[j].bounds()) == 0) continue;
      key.add_to_key(std::int64_t{i} << 32 | j);
      key.add_to_key(static_cast<std::int64_t>(given[i].address - given[j].address));
    }
  }
}

std::unique_ptr<const Script> Script::make(std::vector<Step> steps, std::span<const Array> given,
                                           std::span<const Array> allocated) {
  std::vector<Array> sources(given.begin(), given.end());
  sources.insert(sources.end(), allocated.begin(), allocated.end());
  auto script = std::make_unique<Script>();
  std::vector<Array> launched;
  for (const Step& step : steps) {
    std::vector<Place>& places = script->places_.emplace_back();
    const std::span<const ArrayArgument> arguments = step.arguments.arrays();
    for (std::size_t argument = 0; argument < arguments.size(); ++argument) {
      for (std::size_t item = 0; item < arguments[argument].arrays.size(); ++item) {
        const Array& view = arguments[argument].arrays[item];
        if (view.empty()) continue;
        const std::size_t source =
            std::ranges::find_if(sources, [&](const Array& each) { return holds(each, view); }) - sources.begin();
        if (source == sources.size()) return nullptr;
        for (std::size_t i = 0; i < given.size() && step.executable->written.includes(arguments[argument]); ++i) {
          if (holds(given[i], view)) script->written_.insert(i);
        }
        places.push_back({argument, item, source, view.address - sources[source].address});
        launched.push_back(view);
      }
    }
  }
  for (const Array& array : given) {
    if (!array.empty() && std::ranges::none_of(launched, [&](const Array& view) { return holds(array, view); }))
      return nullptr;
  }
  script->steps_ = std::move(steps);
  return script;
}

void Script::play(std::span<const Array> sources) const {
  std::unique_ptr<std::vector<Played>> played(spare_.exchange(nullptr));
  if (!played) {
    played = std::make_unique<std::vector<Played>>();
    for (const Step& step : steps_) played->push_back({step.arguments});
  }
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    auto& [arguments, maps] = (*played)[i];
    for (const Place& place : places_[i])
      arguments.move_array(place.argument, place.item, sources[place.source].address + place.offset);
    steps_[i].executable->launch(arguments, steps_[i].launch, maps);
  }
  delete spare_.exchange(played.release());
}

}  // namespace hocket
