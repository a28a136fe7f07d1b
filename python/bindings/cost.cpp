#include "cost/cost.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "bindings.hpp"
#include "runtime/executor.hpp"

namespace hocket {
namespace {

using ProductFields = std::tuple<DType, std::int64_t, std::int64_t, std::int64_t>;
using TransferFields = std::tuple<double, double, int, double, bool>;
using RateList = std::array<double, sizeof(Rates) / sizeof(double)>;

template <class Record, class Fields>
std::vector<Record> records_of(const std::vector<Fields>& items) {
  std::vector<Record> records;
  for (const Fields& fields : items) records.push_back(std::apply([](auto... x) { return Record{x...}; }, fields));
  return records;
}

}  // namespace

void bind_cost(nb::module_& module) {
  using namespace nb::literals;

  nb::class_<cost::Work>(module, "Work", "That of a launch whose blocks have one loop.")
      .def(
          "__init__",
          [](cost::Work* self, const std::vector<ProductFields>& products, const std::vector<TransferFields>& loads,
             double instructions, double transcendentals, double steps, double decoded, double promoted, double scaled,
             const std::vector<TransferFields>& stores, std::int64_t blocks, double footprint) {
            const cost::Step step{records_of<cost::Product>(products),
                                  records_of<cost::Transfer>(loads),
                                  instructions,
                                  transcendentals,
                                  steps,
                                  decoded,
                                  promoted,
                                  scaled};
            new (self) cost::Work{{step}, records_of<cost::Transfer>(stores), blocks, footprint};
          },
          "products"_a, "loads"_a, "instructions"_a, "transcendentals"_a, "steps"_a, "decoded"_a, "promoted"_a,
          "scaled"_a, "stores"_a, "blocks"_a, "footprint"_a)
      .def_rw("warp_groups", &cost::Work::warp_groups)
      .def_rw("blocks_per_sm", &cost::Work::blocks_per_sm)
      .def_rw("is_paired", &cost::Work::is_paired)
      .def_rw("ranks", &cost::Work::ranks)
      .def_rw("rewritten", &cost::Work::rewritten)
      .def_rw("waits", &cost::Work::waits)
      .def_rw("longest", &cost::Work::longest)
      .def_rw("latest", &cost::Work::latest)
      .def_rw("is_in_order", &cost::Work::is_in_order)
      .def(
          "nanoseconds",
          [](const cost::Work& self, std::optional<int> gpu, std::optional<int> sms, std::optional<RateList> rates) {
            const Target& target = target_named(executor_for(gpu.value_or(kHost)).options.target);
            return cost::nanoseconds(self, target, rates ? std::bit_cast<Rates>(*rates) : rates_of(target),
                                     sms.value_or(target.typical_sms));
          },
          "gpu"_a, "sms"_a, "rates"_a = nb::none(), "`rates` stand in for the target's, in the order of their table.");

  module.def(
      "target_limits",
      [](std::optional<int> gpu) {
        const Target& target = target_named(executor_for(gpu.value_or(kHost)).options.target);
        const ProductUnit& unit = target.best_unit();
        return std::tuple(target.shared_bytes, unit.m, unit.is_asynchronous(), unit.takes_scales,
                          target.features.largest_cluster > 1, target.has(kWideMmaSync));
      },
      "gpu"_a);
}

}  // namespace hocket
