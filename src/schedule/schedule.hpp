// From tile IR to temporal IR: who does what, and when. The passes are listed in the order in which they run.
#pragma once

#include <unordered_set>

#include "analysis/guards.hpp"
#include "ir/kernel.hpp"
#include "ir/remarks.hpp"
#include "target/target.hpp"

namespace hocket {

// The decisions that shape a kernel. None of them changes its results, beyond the order of floating-point sums.
struct Schedule {
  // Those that users may steer.
#define HOCKET_SCHEDULE_FIELD(type, name, most, member, unit, initial, ...) type member = initial;
#include "hocket/schedule.def"
#undef HOCKET_SCHEDULE_FIELD

  int ranks = 1;             // how many blocks of a cluster run each one of the grid
  int most_held = 64;        // registers of a thread, for left operands that a loop would read again in each step
  int batched = 0;           // registers of a thread, for loads that start together
  bool relay = true;         // a third role prepares right operands that wgmma cannot read as they are loaded
  bool multiplier = true;    // a role of one thread issues the products that need nothing from registers
  bool pair = false;         // the multipliers of neighbouring blocks make their products together
  bool prefill = true;       // loads of settled arrays have a producer of their own, which awaits no previous kernel
  bool is_lean = false;      // roles of one thread keep one warp, and none trades registers: the next kernel needs them
  bool fills_sm = false;     // an SM holds as many lean blocks as it has room for, up to `blocks_per_sm`
  bool crowds_sm = false;    // it holds one more than that, if a producer of one warp leaves room
  bool one_ring = false;     // all that a step loads travels in one slot
  bool hoist = true;         // a product moves up, to run under arithmetic that it does not depend on
  bool exchange = true;      // computed operands pass between warp groups by channels, and not through scratch
  bool stage_stores = true;  // stores leave by TMA, through buffers in shared memory
  bool share_rings = false;  // loops that follow each other use the same rings for tiles of the same type
  bool split_float32 = true;  // where that is permitted
  bool retry_ahead = true;    // a producer awaits the audit of each split sum, and loads for its second attempt
  bool widen_again = false;   // tiles wait for reductions in their narrow dtype

  bool operator==(const Schedule&) const = default;
};

// Whether the user has written the roles of a kernel that is yet to be scheduled.
inline bool is_explicit(const Kernel& kernel) { return kernel.level == kTemporal; }

// Roles that `partition` may make.
inline constexpr std::string_view kRelayName = "relay";
inline constexpr std::string_view kMultiplierName = "multiplier";
inline constexpr std::string_view kPrefillerName = "prefiller";
bool has_role(const Kernel& kernel, std::string_view name);

// Marks the products of f32 that are worth splitting, which the planner then takes for products of bf16. The others are
// marked as wide, if tensor cores can sum in f64. Gives the guards under which it has taken sums to be too short.
Guards permit_splits(Kernel& kernel, const Target& target, const GuardPolicy& policy, Remarks& remarks);

// Tensor memory's products take packed 4-bit floats padded if the other operand is not such. TMA pads only arrays that
// are better aligned than any specialization knows. So this promises that of their parameters, and gives the guards for
// it.
Guards permit_padding(Kernel& kernel, const Target& target, const GuardPolicy& policy);

// Makes each that is marked as split from six products of bf16. Where a chain of fmas might have erred less, the work
// is done again without a split: that of the whole loop, if the loop has no effects.
//
// Leaves: temporal IR; perhaps channels from the program to itself, with their puts and gets but no `consumed`.
void split_float32(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks);

// Gives each wide product an accumulator of f64, which is rounded only where anything but its own sum reads it.
void widen_sums(Kernel& kernel);

// Rewrites the products that their unit cannot take as written: block scales, float16 accumulators, fp8 without wgmma,
// and fp8 sums that have to be exact.
//
// Leaves: temporal IR, in which each mma_scaled is `native`.
void adapt_products(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks);

// Tensor cores ignore the low bits of a tf32. So a cast toward zero that only products read becomes a bitcast.
void drop_truncations(Kernel& kernel);

// A product's result does not lie in the lanes in which a left operand of 8 or 32 bits has to. But the terms of a sum
// may come in any order. Where the right operand has to be rewritten anyway, reorders both, so that the left stays
// where it is.
void regroup_sums(Kernel& kernel, const Schedule& schedule, const Target& target);

// Where a loop keeps a running sum of the rows of a product, lets each lane keep its own part, so that lanes exchange
// nothing until the loop has ended. A factor that scales the sum in each step scales every part, so it must be finite.
// Without roles the same goes for a sum of any small tile, of which each element keeps its own.
void defer_sums(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks);

// In a step where one product feeds another, a product that only accumulates goes behind the next ones that the step
// waits for. It then runs under the arithmetic on their results, and does not hold that up.
void sink_products(Kernel& kernel);

// There, an op that changes a carried sum before a product adds to it, as a decay does, moves up to run under the first
// products that it can. Its result takes the registers of that sum.
void hoist_updates(Kernel& kernel);

// Where one product of a step feeds another through arithmetic, delays the last by one step, and issues it right after
// the next step's first. It then runs under that step's arithmetic, and not after its own.
//
// Leaves: perhaps a channel from the program to itself, with its puts and gets but no `consumed`.
void rotate_loops(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks);

// Where no product would run under the arithmetic between two others, moves up the next one that feeds another too, if
// it does not depend on that arithmetic. Says whether it has moved any.
bool hoist_products(Kernel& kernel);

// A loop that reads again what the loop before it has read runs backward, if its steps may run in any order.
void reverse_sweeps(Kernel& kernel, Remarks& remarks);

// Unrolls each innermost loop by as many steps as `batched` has registers for the loads of, if nothing that the kernel
// does can affect those. A loop of so few steps is gone afterwards.
void unroll_loops(Kernel& kernel, const Schedule& schedule, Remarks& remarks);

// Moves such loads up to the one before, past arithmetic, reductions and stores, while those registers last. A load
// that repeats an earlier one takes its tile.
void hoist_loads(Kernel& kernel, const Schedule& schedule);

// Whether a load has the longest hint of latency. In a kernel with products it then runs ahead though it feeds none,
// and takes its turn in a ring of like tiles. So an epilogue's operands arrive under the last steps, in no new memory.
bool asks_to_run_ahead(const Op& load);

// Turns each load that feeds a tensor-core product, and that nothing the block does can affect, into load_async and
// its wait. It is enough that nothing in the load's innermost loop can: see hand_overs.hpp.
void start_loads_early(Kernel& kernel, const Schedule& schedule, Remarks& remarks);

// Where an early load of several matrices is reshaped into one tall left operand, or into the transpose of a right one,
// marks the reshape as one that `stacks`. Products then read the slot as it is.
void stack_rows(Kernel& kernel);

// TMA can round f32 to tf32 on the way. Where an early load is only cast to that and multiplied, makes the load round,
// so that products read its slot as it is. So too where it is only bitcast, which any load can do.
void round_loads(Kernel& kernel, const Target& target);

// wgmma cannot transpose a tf32, so threads read a left operand that lies across from its slot. Where a loop only adds
// up its products, reorders the rows of the operand and of the sum, so that threads read pairs.
void regroup_rows(Kernel& kernel, const Schedule& schedule, const Target& target);

// A wide copy of a delivered matrix would fill registers through every product up to its last use. So it is made anew
// from the slot, at the first use after each product.
void widen_late(Kernel& kernel);

// wgmma reads its right operand from shared memory, and transposes only 16-bit ones. Where that operand is computed
// from early loads, or lies the wrong way, marks it with a `ready` and its wait, for a relay role to prepare.
void relay_operands(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks);

// A computed operand that wgmma has to read from shared memory goes there by a channel between the warp groups: each
// puts its part as soon as that is made, and gets the whole just before the first product that reads it. All products
// read the one copy, plain or transposed, and stay in flight as they do on a loaded tile.
//
// Leaves: channels from the program to itself, with their puts and gets but no `consumed`.
void exchange_operands(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks);

// A narrow wgmma takes as long to read its operands from shared memory as to multiply them. Where each step of a loop
// reads the same loaded left operand, copies that into registers once, which also frees its slot. Gives how many
// registers a thread spends on that.
std::int64_t hold_operands(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks);

// Where sums lie in tensor memory, one thread can make any that starts from zero and has only delivered operands. Sends
// each of those through a channel, for `partition` to give its products to the multiplier. That role runs ahead, so
// the next sum is made while the consumer works on this one.
//
// Leaves: channels with `sums`, with their puts and gets but no `consumed`.
void delegate_products(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks);
std::unordered_set<const Op*> delegated_products(Kernel& kernel);

// Wraps the body in a loop over logical blocks, so that rings run on from one block into the next.
//
// Where some loads ignore one axis of the grid and others another, blocks share data along both. Then they are dealt
// in bands, of the height at which the blocks that run together read least, or lower where L2 is the limit. Otherwise,
// where a loop's length follows an axis of the grid, they are dealt by the work that they have. A kernel that divides
// one number into a row and a column gets bands too: see tile_numbers.hpp. Of a ragged grid, only the blocks that have
// work are dealt, unless they run in pairs or by turns.
void add_block_loop(Kernel& kernel, const Schedule& schedule, const Target& target, Remarks& remarks);

// Turns each of the consumer's products that can run by itself into mma_async, and sinks its wait to where the result
// is first needed. A product that only accumulates is not waited for within its step: the loop carries its future. So
// it does of any sum in tensor memory that only the next step reads.
void start_products_early(Kernel& kernel, const Schedule& schedule, const Target& target);

// Tells each product whose sum its loop carries how many of its rows are ever stored, where memory decides that. Each
// group of a grouped product ends within a tile, which is then as likely as not to leave a whole warp group nothing to
// store. That group skips its instructions, and so leaves the tensor cores to the others. Needs roles.
//
// Resident blocks that take tiles in a fixed order share L2 only while they keep in step. They are left as they are.
void limit_rows(Kernel& kernel, const Target& target, Remarks& remarks);

// Makes the warp groups of a role issue their products in turn, so that one computes while another multiplies.
void add_turns(Kernel& kernel, const Schedule& schedule, const Target& target);

// Makes each load that runs ahead keep the order of its array's axes, and permutes its tile afterwards. Tiles that
// differ only in that order can then share a ring.
void order_loads(Kernel& kernel);

// Splits the program into roles. Each load_async goes to a producer, with whatever its address and its control flow
// depend on, each relayed operand to a relay, and each delegated product to a multiplier; the rest is the consumer's.
// Without any load_async there is one role.
//
// Every role awaits the previous kernel where the program does, except the prefiller. With `prefill`, that is a second
// producer, for the loads that read only settled arrays, also to find their places. So their rings are full by the time
// that the wait ends.
//
// A product goes on reading its slot after it is issued. A slot is therefore returned just after the wait that retires
// its last reader, and tiles share a channel only if that is the same point for them. Copies of one load, such as
// rotating and splitting a loop leave, share their channel. With `share_rings`, so do like tiles of different loops.
//
// Leaves: one put, one get and one consumed for each slot on every path; rings of the least depth that cannot deadlock.
void partition(Kernel& kernel, const Schedule& schedule, Remarks& remarks);

// Makes two consumers of one. They take alternate blocks from the same rings, so that one ends its block while the
// other multiplies. Each steps over the other's slots by running the loops and branches of that block, with a `skip`
// for each `get`.
//
// They also hand a turn to and fro. That keeps their products apart, but it is needed too: a barrier tells only odd
// laps from even ones, so a consumer may wait for a slot only once it knows that the lap before has arrived.
//
// Without a block loop they alternate in the kernel's own, whose steps may store to the same places. A second turn then
// keeps the stores in order.
//
// Needs: the roles of `partition`, with one such loop each.
void add_ping_pong(Kernel& kernel, Remarks& remarks);

// Pairs blocks along the axis of the grid where they have most loads in common, if they take the same steps there. The
// lowering then multicasts those loads. Where the grid is odd, the last block's partner lies past the end: it fetches
// its share as ever, but its consumers only return their slots.
//
// With `pair`, an axis along which neighbours can make their products together goes first, and needs no `cluster`.
//
// Needs: the same.
void add_clusters(Kernel& kernel, const Schedule& schedule);

// A kernel that its front end marks `may_start_early`, and that says nothing of its neighbours, awaits the previous one
// before all else. Each of its launches is then a dependent one, and overlaps that kernel's end. It does not let the
// next one start early, whose waiting blocks would keep other streams from the SMs. Only Triton's kernels are marked:
// `ct.launch` leaves that choice to its caller, and an export to its own.
void start_early(Kernel& kernel);

}  // namespace hocket
