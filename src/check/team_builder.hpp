// Writes the steps of one team, and finds out on the way which warps belong to it.
//
// It starts with every warp of a block that has no team yet, and follows the first. Whenever the path or a wait depends
// on a number that differs between warps, those that disagree drop out, and are left for a later team.
#pragma once

#include <functional>
#include <map>
#include <unordered_map>

#include "check/protocol.hpp"
#include "check/relevance.hpp"

namespace hocket::checker {

// What all teams share.
struct Extraction {
  int ring_number(const Op& declaration, int block);
  int named_barrier(std::int64_t number, int block, const Op& user);
  int cluster_barrier(const Op& user);
  int pair_barrier(int block, const Op& user);
  int cell_number(const Op& load, int block);  // or -1
  int access_number(int ring, Access access);

  Terms& terms;
  Effort effort;
  Threads threads;
  Relevance relevance;
  Protocol protocol;
  std::vector<std::pair<int, int>> moves;             // pairs of places that take each other's position
  std::map<std::pair<int, std::int64_t>, int> named;  // by block and number
  std::map<std::pair<int, Access>, int> accesses;
};

class TeamBuilder {
 public:
  TeamBuilder(Extraction& shared, std::vector<int> warps);

  Team build();

 private:
  using Acting = std::vector<Lanes>;  // for each warp of the block

  // team_builder.cpp: control flow
  void visit(const Region& region, Acting acting);
  void role(const Op& op);
  void branch(const Op& op);
  void visit_optional(const Op& branch, const Region& side, Acting acting);
  void branch_on_thread(const Op& op, const PerThread& condition);
  void loop(const Op& op);
  Acting narrowed(Acting acting, const Value* condition);
  void assign(const Op& op, const Values& targets, const Values& sources);
  void require_common(const Op& op, Term value);
  int add_branch(const Op& op, Term claim, bool repeats);
  Step& add(Action action, const Op& op);

  // scalars.cpp: values
  Term term(const Value* value, const Op& user);
  Term derive(const Value* value);
  Term opaque(const Value* value, const Op& at, std::int64_t which = 0);
  std::optional<std::int64_t> agree_on(const PerThread& table, const Op& user);
  int variable(const Value* value);
  int place(const Value* value);
  Address address(const Value* slot, int block);

  // effects.cpp: all other ops
  void effect(const Op& op);
  Step& touch(const Op& op, Address slot, Access kind, Queue queue, const Value* offsets, std::int64_t bytes);
  void thread_access(const Op& op);
  void send(const Op& op, const Step& write);
  void tma_copy(const Op& op, int block);
  void in_named_blocks(const Op& op, const Value* rank, const std::function<void(int block)>& action);
  void store_async(const Op& op, int block);
  void product(const Op& op);
  void meet(Action action, const Op& op, int ring, std::int64_t warps);

  // tensor_effects.cpp: the ops of tcgen05
  void tensor_effect(const Op& op);
  void change_tenure(Action action, const Op& op);
  void tensor_move(const Op& op);
  void pipelined(const Op& op);
  void tensor_copy(const Op& op, int block);
  void tensor_product(const Op& op, int block);

  [[nodiscard]] const Acting& acting(const Op& op) const { return acting_.at(op.parent); }
  [[nodiscard]] int here() const { return static_cast<int>(team_.steps.size()); }

  Extraction& shared_;
  Terms& terms_;
  Protocol& protocol_;
  int block_;
  Team team_;
  int depth_ = 0;
  std::unordered_map<const Region*, Acting> acting_;
  std::unordered_map<const Value*, Term> known_;
  std::unordered_map<const Value*, int> variables_;
  std::unordered_map<const Value*, int> places_;
  std::unordered_map<const Op*, int> trips_;  // the variable that tells the trips of each loop apart
};

}  // namespace hocket::checker
