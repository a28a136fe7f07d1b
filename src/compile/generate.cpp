#include "compile/generate.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <ranges>

#include "allocate/registers.hpp"
#include "allocate/shared.hpp"
#include "compile/describe.hpp"
#include "compile/environment.hpp"
#include "compile/review.hpp"
#include "emit/emit.hpp"
#include "explicit/loans.hpp"
#include "ir/rewrite.hpp"
#include "ir/text.hpp"
#include "ir/verify.hpp"
#include "lower/decode_in_parts.hpp"
#include "lower/fill_gaps.hpp"
#include "lower/guard_choices.hpp"
#include "lower/guard_runs.hpp"
#include "lower/lower.hpp"
#include "lower/prefetch.hpp"
#include "lower/sender.hpp"
#include "plan/budget.hpp"
#include "plan/division.hpp"
#include "plan/planner.hpp"
#include "plan/tiles.hpp"
#include "profile/add_probes.hpp"
#include "retile/retile.hpp"
#include "schedule/schedule.hpp"
#include "simplify/simplify.hpp"

namespace hocket {
namespace {

// The passes that only make a kernel faster. HOCKET_SKIP_PASSES leaves some out, to find a fault or to weigh a rule.
constexpr std::array kOptionalPasses{"roll-loops",          "normalize-loops",
                                     "accumulate-products", "recover-views",
                                     "fit-tiles",           "defer-sums",
                                     "guard-masks",         "skip-steps",
                                     "rotate-loops",        "split-loops",
                                     "fold-scales",         "start-loads-early",
                                     "add-block-loop",      "start-products-early",
                                     "add-turns",           "add-ping-pong",
                                     "add-clusters",        "fill-waits",
                                     "defer-stores",        "sink-products",
                                     "hoist-products",      "exchange-operands",
                                     "divide-blocks",       "permit-splits",
                                     "drop-truncations",    "widen-late",
                                     "guard-runs",          "widen-again",
                                     "hold-operands",       "square-exponentials",
                                     "delegate-products",   "decode-in-parts",
                                     "unwrap-sums",         "send-late",
                                     "read-early",          "unroll-loops",
                                     "reverse-sweeps",      "hoist-loads",
                                     "repeat-waits",        "permit-padding",
                                     "add-senders",         "hoist-updates",
                                     "regroup-rows",        "start-early",
                                     "merge-tests",         "limit-rows",
                                     "open-steps-early",    "guard-choices"};

// These fuse or regroup arithmetic, which a Triton kernel may forbid.
constexpr std::array kFusingPasses{"accumulate-products", "defer-sums", "fold-scales", "fuse-multiplies",
                                   "square-exponentials"};

bool is_skipped(std::string_view pass) {
  bool found = false;
  for (const auto word : std::views::split(variable("HOCKET_SKIP_PASSES"), ',')) {
    const std::string_view name(word.begin(), word.end());
    if (std::ranges::find(kOptionalPasses, name) == kOptionalPasses.end())
      refuse_variable("HOCKET_SKIP_PASSES", fmt::format("a list of some of {}", fmt::join(kOptionalPasses, ",")));
    found |= name == pass;
  }
  return found;
}

// The passes, and what they share.
class Pipeline {
 public:
  Pipeline(Kernel kernel, const Target& target, Schedule schedule = {}, Remarks remarks = {})
      : kernel(std::move(kernel)),
        schedule(schedule),
        remarks(std::move(remarks)),
        target_(target),
        is_explicit_(is_explicit(this->kernel)) {}

  // To the normal form, which the planner starts from.
  void normalize() {
    run("simplify");
    between_blocks = judge_blocks(kernel);  // while the blocks and their arrays are still the user's
    run("expand-pieces");
    run("simplify");
    if (!is_explicit_) {
      run("roll-loops");
      run("normalize-loops");
      run("merge-tests");
      run("accumulate-products");
      run("recover-views");
      run("permit-splits");
    }
    run("fold-accesses");
    if (!is_explicit_) run("fit-tiles");
    if (!is_explicit_) run("divide-blocks");
    run("permit-padding");
  }

  // From there to machine IR, as the schedule says.
  Outcome lower() && {
    run("start-early");
    run("split-float32");
    run("widen-sums");
    run("adapt-products");
    run("drop-truncations");
    if (schedule.specialize && !is_explicit_) {
      run("unwrap-sums");
      run("regroup-sums");
      run("guard-masks");  // while loops count, and before rotating peels off a first step that could skip its mask
      run("skip-steps");
      run("defer-sums");
      run("hoist-updates");
      run("sink-products");
      if (schedule.rotate && schedule.overlap_products && target_.best_unit().completion == Completion::CommitGroup)
        run("rotate-loops");
      if (schedule.hoist) run("hoist-products");
      run("split-loops");
      run("fold-scales");  // once no mask stands between a scale and its reduction
      run("simplify");
    }
    if (schedule.batched > 0) run("defer-sums");
    run("fuse-multiplies");
    if (!is_explicit_) run("square-exponentials");
    if (!is_explicit_ && all_mmas(*kernel.body).empty()) run("reverse-sweeps");
    if (schedule.batched > 0) {
      run("unroll-loops");
      run("simplify");
      run("hoist-loads");
      run("simplify");
    }

    if (is_explicit_) {
      run("remove-idle-guards");
    } else {
      if (schedule.specialize) run("start-loads-early");
      const bool has_producer = !all_ops(*kernel.body, Opcode::LoadAsync).empty();
      if (has_producer) run("stack-rows");
      if (has_producer) run("round-loads");
      if (has_producer) run("regroup-rows");
      const bool is_persistent = schedule.persistent && has_producer;
      if (schedule.relay && has_producer) run("relay-operands");
      if (has_producer) run("widen-late");
      if (has_producer) run("exchange-operands");
      if (has_producer) run("hold-operands");
      if (schedule.multiplier && has_producer) run("delegate-products");
      if (is_persistent) run("add-block-loop");
      run("start-products-early");  // while the program is still one, so that releases can follow the waits
      if (schedule.turns && has_producer) run("add-turns");
      if (schedule.share_rings) run("order-loads");
      run("partition");
      if (has_producer && schedule.ping_pong) run("add-ping-pong");
      if (is_persistent && (schedule.cluster > 1 || schedule.pair)) run("add-clusters");
    }
    kernel.attributes.set_flag("no_staging", !schedule.stage_stores);
    const Kernel trial = lower_on_trial();
    confirm_turns(kernel, trial, remarks);
    deal_shared_memory(kernel, trial, schedule, target_);
    auto scheduled = std::make_shared<const Kernel>(clone(kernel));

    if (!is_explicit_) run("limit-rows");
    run("lower");
    run("simplify");
    if (schedule.widen_again) run("widen-again");
    run("guard-runs");
    run("guard-choices");
    run("decode-in-parts");
    run("add-senders");
    run("place-buffers");
    run("trade-registers");
    if (!is_explicit_) run("open-steps-early");
    run("fill-waits");
    run("send-late");
    run("read-early");
    run("repeat-waits");
    if (schedule.defer_stores) run("defer-stores");
    if (schedule.prefetch && !is_explicit_) run("prefetch-first-loads");
    return {std::move(scheduled), std::make_shared<const Kernel>(std::move(kernel)),
            std::move(remarks),   has_rotated_,
            has_deferred_,        has_hoisted_,
            held_registers_};
  }

  void run(std::string_view name) {
    const std::map<std::string_view, std::function<void()>> passes{
        {"simplify", [&] { simplify(kernel); }},
        {"roll-loops", [&] { roll_loops(kernel, remarks); }},
        {"normalize-loops", [&] { normalize_loops(kernel); }},
        {"merge-tests", [&] { merge_tests(kernel); }},
        {"accumulate-products", [&] { accumulate_products(kernel); }},
        {"recover-views", [&] { guards = recover_views(kernel, policy, remarks); }},
        {"fold-accesses", [&] { fold_accesses(kernel); }},
        {"expand-pieces", [&] { expand_pieces(kernel); }},
        {"adapt-products", [&] { adapt_products(kernel, schedule, target_, remarks); }},
        {"permit-splits",
         [&] { std::ranges::move(permit_splits(kernel, target_, policy, remarks), std::back_inserter(guards)); }},
        {"permit-padding",
         [&] { std::ranges::move(permit_padding(kernel, target_, policy), std::back_inserter(guards)); }},
        {"start-early", [&] { start_early(kernel); }},
        {"split-float32", [&] { split_float32(kernel, schedule, target_, remarks); }},
        {"widen-sums", [&] { widen_sums(kernel); }},
        {"fit-tiles", [&] { fit_tiles(kernel, target_, remarks); }},
        {"divide-blocks", [&] { divide_blocks(kernel, target_, remarks); }},
        {"cut-everywhere", [&] { retile_everywhere(kernel, Retiling::Kind::Cut); }},
        {"shorten-everywhere", [&] { retile_everywhere(kernel, Retiling::Kind::Shorten); }},
        {"pad-everywhere", [&] { retile_everywhere(kernel, Retiling::Kind::Pad); }},
        {"swap-everywhere", [&] { retile_everywhere(kernel, Retiling::Kind::Swap); }},
        {"stack-everywhere", [&] { retile_everywhere(kernel, Retiling::Kind::Stack); }},
        {"unwrap-sums", [&] { unwrap_sums(kernel); }},
        {"regroup-sums", [&] { regroup_sums(kernel, schedule, target_); }},
        {"relay-operands", [&] { relay_operands(kernel, schedule, target_, remarks); }},
        {"defer-sums", [&] { defer_sums(kernel, schedule, target_, remarks); }},
        {"guard-masks", [&] { guard_masks(kernel); }},
        {"skip-steps", [&] { skip_steps(kernel, remarks); }},
        {"rotate-loops", [&] { rotate(); }},
        {"hoist-updates", [&] { hoist_updates(kernel); }},
        {"sink-products", [&] { sink_products(kernel); }},
        {"hoist-products", [&] { has_hoisted_ = hoist_products(kernel); }},
        {"exchange-operands", [&] { exchange_operands(kernel, schedule, target_, remarks); }},
        {"hold-operands", [&] { held_registers_ = hold_operands(kernel, schedule, target_, remarks); }},
        {"delegate-products", [&] { delegate_products(kernel, schedule, target_, remarks); }},
        {"split-loops", [&] { split_loops(kernel, remarks); }},
        {"fold-scales", [&] { fold_scales(kernel); }},
        {"limit-rows", [&] { limit_rows(kernel, target_, remarks); }},
        {"add-turns", [&] { add_turns(kernel, schedule, target_); }},
        {"fuse-multiplies", [&] { fuse_multiplies(kernel); }},
        {"square-exponentials", [&] { square_exponentials(kernel); }},
        {"reverse-sweeps", [&] { reverse_sweeps(kernel, remarks); }},
        {"unroll-loops", [&] { unroll_loops(kernel, schedule, remarks); }},
        {"hoist-loads", [&] { hoist_loads(kernel, schedule); }},
        {"start-loads-early", [&] { start_loads_early(kernel, schedule, remarks); }},
        {"stack-rows", [&] { stack_rows(kernel); }},
        {"round-loads", [&] { round_loads(kernel, target_); }},
        {"regroup-rows", [&] { regroup_rows(kernel, schedule, target_); }},
        {"widen-late", [&] { widen_late(kernel); }},
        {"drop-truncations", [&] { drop_truncations(kernel); }},
        {"add-block-loop", [&] { add_block_loop(kernel, schedule, target_, remarks); }},
        {"start-products-early", [&] { start_products_early(kernel, schedule, target_); }},
        {"order-loads", [&] { order_loads(kernel); }},
        {"partition", [&] { partition(kernel, schedule, remarks); }},
        {"add-ping-pong", [&] { add_ping_pong(kernel, remarks); }},
        {"add-clusters", [&] { add_clusters(kernel, schedule); }},
        {"remove-idle-guards", [&] { remove_idle_guards(kernel); }},
        {"lower", [&] { kernel = hocket::lower(kernel, target_, remarks); }},
        {"widen-again", [&] { widen_again(kernel); }},
        {"guard-runs", [&] { guard_runs(kernel); }},
        {"guard-choices", [&] { guard_choices(kernel, remarks); }},
        {"decode-in-parts", [&] { decode_in_parts(kernel); }},
        {"place-buffers",
         [&] {
           place_buffers(kernel);
           keep_out_waiting_blocks(kernel, target_);
         }},
        {"trade-registers", [&] { trade_registers(kernel, target_); }},
        {"add-senders", [&] { add_senders(kernel, remarks); }},
        {"open-steps-early", [&] { open_steps_early(kernel); }},
        {"send-late", [&] { send_late(kernel); }},
        {"read-early", [&] { read_early(kernel); }},
        {"repeat-waits", [&] { repeat_waits(kernel); }},
        {"fill-waits", [&] { fill_waits(kernel); }},
        {"defer-stores", [&] { has_deferred_ = defer_stores(kernel, remarks); }},
        {"prefetch-first-loads", [&] { prefetch_first_loads(kernel, remarks); }},
    };
    const auto found = passes.find(name);
    if (found == passes.end()) {
      std::string known;
      for (const auto& pass : passes) known += fmt::format("{}{}", known.empty() ? "" : ", ", pass.first);
      throw Error(ErrorKind::Value, {}, fmt::format("there is no pass named '{}'", name), "the passes are " + known);
    }
    if (is_skipped(name) || (kernel.attributes.has("no_fusion") && std::ranges::count(kFusingPasses, name) > 0)) return;
    found->second();
    if (!variable("HOCKET_DUMP_IR").empty()) fmt::print(stderr, "// after {}\n{}\n", name, print(kernel));
    verify(kernel);
  }

  Kernel kernel;
  Schedule schedule;
  Remarks remarks;
  GuardPolicy policy;
  Guards guards;
  BlocksVerdict between_blocks;

 private:
  void rotate() {
    const std::size_t before = remarks.choices.size();
    rotate_loops(kernel, schedule, target_, remarks);
    has_rotated_ = remarks.choices.size() > before;
  }

  [[nodiscard]] Kernel lower_on_trial() const {
    Remarks unheard;
    Kernel trial = hocket::lower(kernel, target_, unheard);
    remove_dead_code(trial);
    add_senders(trial, unheard);
    place_buffers(trial);
    return trial;
  }

  const Target& target_;
  bool is_explicit_;  // the user has written the roles
  bool has_rotated_ = false;
  bool has_deferred_ = false;
  bool has_hoisted_ = false;
  std::int64_t held_registers_ = 0;
};

Pipeline normalized(Kernel kernel, const Target& target, const CompileOptions& options) {
  if (!options.has_long_axis) kernel.attributes.set("longest_axis", kLongestUsualAxis);
  Pipeline front(std::move(kernel), target);
  front.policy = options.guards;
  front.normalize();
  return front;
}

Planner planner_for(Pipeline& front, const Target& target) {
  return {std::move(front.kernel), target, [&target, remarks = std::move(front.remarks)](const Plan& plan) {
            return Pipeline(clone(*plan.program), target, plan.schedule, remarks).lower();
          }};
}

Generated finish(Kernel machine, bool is_proved, const CompileOptions& options) {
  Generated generated = describe(machine);
  if (options.probe_events > 0) generated.probes = add_probes(machine, options.probe_events);
  generated.cuda = emit_cuda(machine, options.bounded_waits || !is_proved);
  generated.machine = std::make_shared<Kernel>(std::move(machine));
  return generated;
}

Generated with_verdict(Generated generated, const Review& review) {
  generated.report.verdict = review.verdict.name();
  generated.report.warnings = review.warnings;
  return generated;
}

}  // namespace

Generated generate(const Kernel& kernel, const CompileOptions& options, const Assembler& assemble) {
  Review review(kernel);
  if (kernel.level == kMachine) return with_verdict(finish(clone(kernel), false, options), review);
  const Target& target = target_named(options.target);
  Pipeline front = normalized(clone(kernel), target, options);
  Planner planner = planner_for(front, target);
  std::map<const Candidate*, Generated> finished;
  const Candidate* choice = &planner.choose();
  for (; !finished.contains(choice); choice = &planner.choose()) {
    const Kernel& machine = *choice->outcome.machine;
    if (!choice->can_launch() && machine.attributes.has("ranks"))
      return generate(kept_whole(clone(kernel)), options, assemble);
    if (!choice->can_launch()) refuse_for_shared_memory(machine, target);
    Generated generated;
    std::vector<Fault> faults;
    const auto build = [&](bool is_proved) {
      generated = finish(clone(machine), is_proved, options);
      if (assemble) faults = assemble(generated);
    };
    if (review.accepts(machine, choice->plan.schedule.specialize, build)) {
      finished[choice] = with_verdict(std::move(generated), review);
      if (assemble) planner.confirm(std::move(faults));
    } else {
      planner.reject(review.verdict.location);
    }
  }

  Generated generated = std::move(finished.at(choice));
  Remarks remarks = planner.explain();
  if (target.is_untried && options.trials == nullptr)
    remarks.chose(kernel.location, fmt::format("the path for {} has never run on hardware", options.target));
  generated.report.choices = std::move(remarks.choices);
  generated.report.fallbacks = std::move(remarks.fallbacks);
  generated.report.between_blocks = std::move(front.between_blocks);
  generated.plan.guards = std::move(front.guards);
  generated.scheduled = choice->outcome.scheduled;
  return generated;
}

Guards normalize(Kernel& kernel, const CompileOptions& options) {
  Pipeline front = normalized(std::move(kernel), target_named(options.target), options);
  kernel = std::move(front.kernel);
  return std::move(front.guards);
}

void run_pass(Kernel& kernel, std::string_view name, const CompileOptions& options) {
  const Target& target = target_named(options.target);
  Kernel unscheduled = clone(kernel);
  if (all_ops(*kernel.body, Opcode::Role).empty()) unscheduled.level = kTile;  // whatever an earlier pass has left
  const Plan plan = first_plan(std::make_shared<const Kernel>(std::move(unscheduled)), target);
  Pipeline pipeline(std::move(kernel), target, plan.schedule);
  pipeline.run(name);
  kernel = std::move(pipeline.kernel);
}

}  // namespace hocket
