#include "recording.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace hocket {
namespace {

using namespace nb::literals;

template <class... Entries>
nb::object dict_of(Entries&&... entries) {
  return nb::dict().type()(std::forward<Entries>(entries)...);
}

template <class Item, class Convert>
nb::list list_of(const std::vector<Item>& items, Convert convert) {
  nb::list all;
  for (const Item& item : items) all.append(convert(item));
  return all;
}

nb::object site_data(const ProbeSite& site) {
  return dict_of("activity"_a = nb::cast(site.activity).attr("name"), "channel"_a = site.channel, "file"_a = site.file,
                 "first_line"_a = site.first_line, "last_line"_a = site.last_line,
                 "tensor_cycles"_a = site.tensor_cycles, "ends_block"_a = site.ends_block);
}

nb::object track_data(const Track& track) {
  const auto total = [](const Track::Total& each) { return nb::make_tuple(each.visits, each.cycles); };
  const auto event = [](const Track::Event& each) { return nb::make_tuple(each.site, each.end); };
  return dict_of("block"_a = track.block, "role"_a = track.group.role, "group"_a = track.group.index,
                 "start"_a = track.start, "nanoseconds"_a = track.nanoseconds,
                 "totals"_a = list_of(track.totals, total), "events"_a = list_of(track.events, event));
}

}  // namespace

nb::object plain_data(const Recording& recording) {
  return dict_of("kernel"_a = recording.kernel, "gpu"_a = recording.gpu,
                 "sites"_a = list_of(recording.sites, site_data), "tracks"_a = list_of(recording.tracks, track_data),
                 "spill_bytes"_a = recording.resources.spill_bytes, "notes"_a = recording.resources.notes);
}

void bind_recording(nb::module_& module) {
  nb::enum_<Activity>(module, "Activity")
      .value("COMPUTE", Activity::Compute)
      .value("LOAD", Activity::Load)
      .value("STORE", Activity::Store)
      .value("MULTIPLY", Activity::Multiply)
      .value("FULL_SLOT", Activity::FullSlot)
      .value("EMPTY_SLOT", Activity::EmptySlot)
      .value("PRODUCTS", Activity::Products)
      .value("STAGING", Activity::Staging)
      .value("COPIES", Activity::Copies)
      .value("SYNC", Activity::Sync)
      .value("TURN", Activity::Turn)
      .value("PREVIOUS_GRID", Activity::PreviousGrid);
}

}  // namespace hocket
