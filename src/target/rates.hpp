// How fast a GPU does what kernels ask of it. src/cost turns work into time with these.
#pragma once

#include "target/target.hpp"

namespace hocket {

// Times are in nanoseconds, and rates are for each nanosecond. Every member is a double, which bench/fit_rates.py fits.
struct Rates {
  // One SM.
  double cycles;
  double shared_bytes;  // that product units read from shared memory, and loads write to it
  double loaded_bytes;
  double stored_bytes;
  double exchanged_bytes;  // that a rank sends to the others
  double latency;          // of a load
  double step;             // what each step of a loop costs beside its work
  double block;            // and each block
  double exchange;         // and each exchange

  // Instructions for each element.
  double to_decode;   // of an operand
  double to_split;    // of a left operand of float32, with its share of the right
  double to_promote;  // of a step's product
  double to_scale;    // the same, with its factors

  // How many times slower.
  double two_lines;        // a loaded row that spans two lines of the cache
  double split_sectors;    // besides, if it starts within a sector
  double by_copies;        // a load that only cp.async can make
  double by_registers;     // and one that not even that can
  double narrow_stores;    // a store whose rows are far shorter than a line
  double thread_stores;    // a store that TMA cannot make
  double deferred_stores;  // one that leaves during the next block, which is under 1
  double paired_steps;     // each block of a pair waits for the other
  double paired_loads;     // L2, for a load that a pair makes once; also under 1
  double uneven_blocks;    // device memory, if many SMs have one block more than many others

  // A chain, in which the arithmetic of a warp group and its products wait for each other.
  double chain_wait;         // cycles for each wait in a step, with two warp groups
  double chain_instruction;  // and for each instruction of a thread
  double one_group;          // times as many. A warp waits on itself more than on others, so further groups add little.
  double three_groups;
  double four_groups;
  double narrowest;    // a product with fewer columns takes as long, since it has to read its left operand
  double chain_ends;   // the steps that a block loses, as its first and its last overlap with nothing
  double chain_block;  // and the time that it loses besides

  // The share of a long block that runs on after the mean SM has finished.
  double last_block;
  double last_block_in_order;  // where the GPU starts them in the order of the grid

  // The whole GPU.
  double launch;
  double late_launch;     // besides, if its blocks find no room beside those of a launch like it
  double pair;            // besides, if they come in pairs
  double cached_bytes;    // from L2
  double streamed_bytes;  // from device memory, and to it
  double both_ways;       // times as long, for bytes that are read and written by turns
  double filled_bytes;    // of zeros, for rows past an array's edge. TMA is slow at that on all SMs together.

  // How well two things overlap. With 1 their times add up, and as it grows only the longer counts.
  double overlap_in_step;
  double overlap_in_launch;
  double overlap_with_filling;
};

// Only an H100 has been measured, and it stands for the others. Their product units have rates of their own.
const Rates& rates_of(const Target& target);

}  // namespace hocket
