#include "check/check.hpp"

#include "check/explain.hpp"
#include "check/explore.hpp"
#include "check/extract.hpp"
#include "check/ordering.hpp"
#include "check/registers.hpp"
#include "check/witness.hpp"

namespace hocket {
namespace {

using namespace checker;

std::optional<Fault> try_to_prove(const Protocol& protocol, Terms& terms, Effort effort) {
  Graph graph;
  if (std::optional<Fault> fault = explore(protocol, terms, effort, graph)) return fault;
  return find_disorder(protocol, graph);
}

Verdict check_protocol(const Kernel& machine) {
  Terms terms(machine);
  if (!try_to_prove(extract(machine, terms, Effort::Quick), terms, Effort::Quick)) return {};
  const Protocol protocol = extract(machine, terms, Effort::Thorough);
  const std::optional<Fault> doubt = try_to_prove(protocol, terms, Effort::Thorough);
  if (!doubt) return {};
  const std::optional<Run> witness = find_witness(protocol, terms);
  return witness ? refutation(protocol, *witness) : doubt_of(protocol, *doubt);
}

}  // namespace

std::string_view Verdict::name() const {
  return kind == Kind::Proved ? "proved" : kind == Kind::Refuted ? "refuted" : "unknown";
}

Verdict check(const Kernel& machine) {
  try {
    Verdict verdict = check_registers(machine);
    return verdict.kind == Verdict::Kind::Proved ? check_protocol(machine) : verdict;
  } catch (const BeyondReach& limit) {
    return {Verdict::Kind::Unknown, limit.location, limit.reason};
  }
}

}  // namespace hocket
