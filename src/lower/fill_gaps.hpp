// Between the last product of one tile and the first of the next, the tensor cores stand idle. These passes move work
// out of that gap, to where products are in flight. All need machine IR whose roles' registers are settled.
#pragma once

#include "ir/kernel.hpp"
#include "ir/remarks.hpp"

namespace hocket {

std::vector<Region*> steps_of_products(Region& region);  // the bodies of the innermost loops of products

// Where a thread would only wait for a product, gives it work that does not need the result. A loop's last product
// runs on after the loop has ended, under the scalar arithmetic and the loads of the epilogue. A product that is
// awaited at once takes the loads before it that only later ops read.
void fill_waits(Kernel& machine);

// Where threads add each product to their sums, as for 8-bit floats, a warp group has only the time of the other's
// product for that and for starting its next one. So what a step of several first awaits and reads is awaited and read
// under the last product of the step before.
void open_steps_early(Kernel& machine);

// A tile that is staged between the products of a step is fenced and sent only before the step's last wait, where the
// warp would idle. This serves where there is no sender.
void send_late(Kernel& machine);

// Shared memory answers slowly while products read it. So where a step waits for one product while another runs, the
// vectors that it then reads from slots are read before the wait, if there are registers for them.
void read_early(Kernel& machine);

// ptxas forgets a wait at the end of a step. If the next scales that sum while its own first product runs, ptxas waits
// for that product too. So such a step starts with the same wait again, which finds nothing in flight.
void repeat_waits(Kernel& machine);

// Where each step of a loop runs a loop of products and ends in stores by TMA, holds the stored tiles in registers, if
// there are enough, and sends them a box at a time during the next step's products. Returns whether it found any.
bool defer_stores(Kernel& machine, Remarks& remarks);

}  // namespace hocket
