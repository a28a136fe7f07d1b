#include "check/fold.hpp"

#include <algorithm>
#include <set>

#include "check/ordering.hpp"

namespace hocket::checker {
namespace {

constexpr int kFewestFarSlots = 10;

// Neighbouring slots of a wheel, which become one.
struct Gap {
  [[nodiscard]] int folded(int slot) const { return count > 0 && slot > first ? slot - count + 1 : slot; }

  int first = 0;
  int count = 0;
};

// For each wheel, the longest run of slots that no event touches, if it is long enough.
std::vector<Gap> find_gaps(const Protocol& protocol, const Graph& graph) {
  std::vector<std::set<int>> touched(protocol.wheels);
  for (const Ring& ring : protocol.rings) touched[ring.wheel] = {0, ring.slots};
  for (const std::vector<Edge>& edges : graph) {
    for (const Edge& edge : edges) {
      for (const Event& event : edge.trace) {
        if (const int ring = event.step->buffer.ring; ring >= 0)
          touched[protocol.rings[ring].wheel].insert(event.buffer_slot);
        if (const int ring = event.step->barrier.ring; ring >= 0)
          touched[protocol.rings[ring].wheel].insert(event.barrier - protocol.rings[ring].first_barrier);
      }
    }
  }
  std::vector<Gap> gaps(protocol.wheels);
  for (int wheel = 0; wheel < protocol.wheels; ++wheel) {
    int first = 0;
    for (const int slot : touched[wheel]) {
      if (slot - first >= std::max(gaps[wheel].count, kFewestFarSlots)) gaps[wheel] = {first, slot - first};
      first = slot + 1;
    }
  }
  return gaps;
}

}  // namespace

bool can_fold(const Protocol& protocol, const Graph& graph) {
  return std::ranges::any_of(protocol.rings, [](const Ring& ring) { return ring.slots > kFewestFarSlots; }) &&
         std::ranges::any_of(find_gaps(protocol, graph), &Gap::count);
}

std::optional<Fault> find_disorder_folded(const Protocol& protocol, Graph graph) {
  if (!can_fold(protocol, graph)) return find_disorder(protocol, graph);
  const std::vector<Gap> gaps = find_gaps(protocol, graph);
  Protocol folded = protocol;
  std::vector<Ring>& rings = folded.rings;
  int& barriers = folded.barriers = 0;
  for (Ring& ring : rings) {
    if (gaps[ring.wheel].count > 0) ring.far = gaps[ring.wheel].first;
    ring.slots = gaps[ring.wheel].folded(ring.slots);
    ring.first_barrier = barriers;
    if (!ring.holds_data()) barriers += ring.slots;
  }
  for (std::vector<Edge>& edges : graph) {
    for (Edge& edge : edges) {
      for (Event& event : edge.trace) {
        if (const int ring = event.step->buffer.ring; ring >= 0)
          event.buffer_slot = gaps[rings[ring].wheel].folded(event.buffer_slot);
        if (const int ring = event.step->barrier.ring; ring >= 0) {
          const int slot = event.barrier - protocol.rings[ring].first_barrier;
          event.barrier = rings[ring].first_barrier + gaps[rings[ring].wheel].folded(slot);
        }
      }
    }
  }
  return find_disorder(folded, graph);
}

}  // namespace hocket::checker
