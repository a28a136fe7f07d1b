// A warp-specialized GEMM, known to be right on an H100: C[M,N] = A[M,K] * B[K,N], float32 accumulation.
// Header-free, for NVRTC. ../workloads.py prepends one generated function,
//     wgmma(float (&d)[BN / 2], u64 a_descriptor, u64 b_descriptor, int accumulate),
// and defines every macro below (its GEMM table holds the values).
//
//   DTYPE        0 bf16, 1 fp16, 2 fp8 e4m3. C is fp16 for fp16 inputs, else bf16.
//   BM, BN       Tile of one CTA. A K block is always 128 bytes deep (64 or 128 elements).
//   STAGES       Slots in the shared-memory ring.
//   CONSUMERS    Warpgroups that issue wgmma.
//   PINGPONG     0: consumers split each tile by rows. 1: two consumers own alternate tiles.
//   SPECIALIZE   1: a producer warp issues the loads. 0: consumer warp 0 issues them in its loop.
//   SETMAXNREG   1: the producer is a whole warpgroup and donates its registers. 0: it is one warp.
//   IN_FLIGHT    wgmma groups left running when the next K block is started (0 or 1).
//   CLUSTER_M/N  CTAs of a cluster along M (they share B by multicast) and along N (they share A).
//   GROUP        Rasterization: height of a band, in cluster tiles. 1 is plain row-major order.
//   EPILOGUE     0: global stores from registers. 1: stmatrix and TMA store after the K loop.
//                2: the same, deferred into the first K blocks of the next tile.
//   STORE_ROWS   Rows per TMA store: 16 (each warp alone) or 64 (the warpgroup, named barrier).
//   STORE_BUFS   Staging buffers per consumer, each 64 x 64 outputs (8 KiB).
//   EVICT_FIRST  1: C is stored with the L2 evict-first policy.
//   A_MN, B_MN   1: the operand is MN-major (A is [K,M], B is [K,N]); 16-bit types only.
//   PROMOTE      n > 0: every n K blocks, add the accumulator into other registers (accurate fp8).
//   PDL          1: programmatic dependent launch.
//   WATCHDOG     1: a barrier wait traps after about a second, instead of hanging.
//
// Persistence is the host's choice: the tile loop strides by the grid, whatever its size.
// M, N and K may be ragged, but rows must start 16-byte aligned, and a TMA store writes whole
// 16-byte units: unless EPILOGUE is 0, each row of C is overwritten up to the next multiple of 8.

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
struct __align__(64) TensorMap {
  u64 opaque[16];
};

#define FN __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int BK = DTYPE == 2 ? 128 : 64;
constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
constexpr int SHARERS = PINGPONG ? 1 : CONSUMERS;  // consumers that work on one tile
constexpr int SLABS = BM / SHARERS / 64;           // 64-row accumulators per consumer
constexpr int CHUNKS = SLABS * (BN / 64);          // 64 x 64 pieces of C per consumer
constexpr int THREADS = 128 * CONSUMERS + (!SPECIALIZE ? 0 : SETMAXNREG ? 128 : 32);
constexpr int PRODUCER_REGS = CONSUMERS == 2 ? 40 : 32;
constexpr int CONSUMER_REGS = CONSUMERS == 2 ? 232 : 160;

// Shared memory: ring slots (A then B), staging buffers, barriers. Tiles are 1024-byte aligned.
constexpr u32 A_BYTES = BM * 128;
constexpr u32 STAGE_BYTES = A_BYTES + BN * 128;
constexpr u32 STAGING = STAGES * STAGE_BYTES;
constexpr u32 FULL = STAGING + (EPILOGUE ? CONSUMERS * STORE_BUFS * 8192 : 0);
constexpr u32 EMPTY = FULL + 8 * STAGES;
constexpr u32 TURN = EMPTY + 8 * STAGES;

static_assert(TURN + 16 <= 232448, "shared memory");
static_assert(BM % (64 * SHARERS) == 0 && BN % 64 == 0 && BN <= 256, "tile shape");
static_assert(DTYPE != 2 || !(A_MN || B_MN), "fp8 wgmma reads K-major operands only");
static_assert(!PINGPONG || (CONSUMERS == 2 && SPECIALIZE), "ping-pong needs two consumers and a producer");
static_assert(!SETMAXNREG || (SPECIALIZE && CONSUMERS >= 2), "no registers to move");

// ---- Barriers ---------------------------------------------------------------------------------

FN bool elect() {  // true in one lane of a converged warp
  u32 one;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(one));
  return one;
}

FN void mbar_init(u32 bar, u32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}

FN void mbar_expect(u32 bar, u32 bytes) {  // one arrival, and `bytes` more to wait for
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}

FN void mbar_arrive(u32 bar) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar) : "memory"); }

FN void mbar_arrive_at(u32 bar, u32 rank) {  // the same barrier in CTA `rank` of the cluster
  asm volatile(
      "{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1;"
      "  mbarrier.arrive.shared::cluster.b64 _, [a]; }" ::"r"(bar),
      "r"(rank)
      : "memory");
}

FN bool mbar_try(u32 bar, u32 parity) {
  u32 done;
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(done)
               : "r"(bar), "r"(parity)
               : "memory");
  return done;
}

FN void mbar_wait(u32 bar, u32 parity) {  // returns once the barrier's current phase is not `parity`
#if WATCHDOG  // brkpt assembles to the same instruction as trap, but trap costs the consumers their extra registers
  const long long start = clock64();
  while (!mbar_try(bar, parity))
    if (clock64() - start > 2000000000) asm volatile("brkpt;");
#else
  while (!mbar_try(bar, parity)) {
  }
#endif
}

struct Ring {
  u32 stage = 0, phase = 0;
  FN void next() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
  FN void skip(u32 n) {
    stage += n;
    phase ^= stage / STAGES & 1;
    stage %= STAGES;
  }
};

// ---- Tile order -------------------------------------------------------------------------------

// Cluster tiles are numbered down the columns of a band GROUP high, so that one wave covers a
// near-square block of C. Odd bands run right to left and start on the B that is still in L2.
struct Tiles {
  u32 rows, columns, rank;
  FN u32 count() const { return rows * columns; }
  FN int2 origin(u32 tile) const {
    const u32 band = tile / (GROUP * columns), within = tile % (GROUP * columns);
    const u32 height = min(rows - band * GROUP, (u32)GROUP);
    const u32 row = band * GROUP + within % height;
    const u32 column = GROUP > 1 && band % 2 ? columns - 1 - within / height : within / height;
    return make_int2((row * CLUSTER_M + rank % CLUSTER_M) * BM, (column * CLUSTER_N + rank / CLUSTER_M) * BN);
  }
};

// ---- Loads ------------------------------------------------------------------------------------

template <bool MULTICAST>
FN void tma_load(u32 dst, const TensorMap& map, int inner, int outer, u32 bar, u16 mask) {
  if (MULTICAST)
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(dst),
        "l"(&map), "r"(inner), "r"(outer), "r"(bar), "h"(mask)
        : "memory");
  else
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(dst),
        "l"(&map), "r"(inner), "r"(outer), "r"(bar)
        : "memory");
}

// One K block of an operand EXTENT wide. PARTS CTAs need it: each fetches one part for all of them.
// K-major: EXTENT rows of 128 bytes. MN-major: EXTENT / 64 panels, each BK rows of 128 bytes.
template <int EXTENT, bool MN_MAJOR, int PARTS>
FN void load_operand(u32 dst, const TensorMap& map, int mn, int k, u32 part, u32 bar, u16 mask) {
  const u32 row = part * ((MN_MAJOR ? BK : EXTENT) / PARTS);
  if (MN_MAJOR) {
    UNROLL
    for (int panel = 0; panel < EXTENT / 64; ++panel)
      tma_load<(PARTS > 1)>(dst + (panel * BK + row) * 128, map, mn + panel * 64, k + row, bar, mask);
  } else {
    tma_load<(PARTS > 1)>(dst + row * 128, map, k, mn + row, bar, mask);
  }
}

// Waits for the next slot to be free in every CTA of the cluster, then fills it. One thread.
FN void fill_slot(u32 smem, Ring& ring, const TensorMap& a, const TensorMap& b, int2 origin, int kb, u32 rank) {
  const u32 rank_m = rank % CLUSTER_M, rank_n = rank / CLUSTER_M;
  const u16 same_row = ((1 << CLUSTER) - 1) / ((1 << CLUSTER_M) - 1) << rank_m;
  const u16 same_column = ((1 << CLUSTER_M) - 1) << rank_n * CLUSTER_M;
  const u32 slot = smem + ring.stage * STAGE_BYTES, full = smem + FULL + 8 * ring.stage;
  mbar_wait(smem + EMPTY + 8 * ring.stage, ring.phase ^ 1);  // passes at once on the first lap
  mbar_expect(full, STAGE_BYTES);                            // includes the parts that peers send
  load_operand<BM, A_MN, CLUSTER_N>(slot, a, origin.x, kb * BK, rank_n, full, same_row);
  load_operand<BN, B_MN, CLUSTER_M>(slot + A_BYTES, b, origin.y, kb * BK, rank_m, full, same_column);
  ring.next();
}

// A CTA must outlive the arrivals that its peers send to its empty barriers. One thread.
FN void await_last_releases(u32 smem, Ring ring) {
  for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, ring.next()) mbar_wait(smem + EMPTY + 8 * ring.stage, ring.phase ^ 1);
}

// ---- Tensor cores -----------------------------------------------------------------------------

template <bool MN_MAJOR>
struct Operand {
  static constexpr u64 LBO = MN_MAJOR ? BK * 128 : 0;  // bytes between 64-wide panels
  static constexpr u64 SBO = 1024;                     // bytes between groups of 8 rows
  static constexpr u32 K_STEP = MN_MAJOR ? 2048 : 32;  // bytes per wgmma along K
  // `base` is address_field() of some address, `offset` is in bytes from there.
  static FN u64 descriptor(u32 base, u32 offset) {
    return (1ull << 62 | SBO / 16 << 32) | (base + u32(LBO / 16 << 16) + offset / 16);
  }
};

FN u32 address_field(u32 address) { return (address & 0x3ffff) / 16; }

FN void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FN void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
FN void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Emits nothing. It keeps the C++ compiler from moving a read of `d` above the wait before it.
FN void pin(float (&d)[SLABS][BN / 2]) {
  UNROLL
  for (int s = 0; s < SLABS; ++s) {
    UNROLL
    for (int i = 0; i < BN / 2; ++i) asm volatile("" : "+f"(d[s][i])::"memory");
  }
}

// ---- Epilogue ---------------------------------------------------------------------------------

FN u32 pack(float low, float high) {
  u32 pair;
  if (DTYPE == 1) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// A consumer's finished rows of a tile. In chunk c, pair[c][p] of a thread holds two neighbours in
// row 16 * warp + lane / 4 + 8 * (p % 2), at column 8 * (p / 2) + 2 * (lane % 4).
struct Output {
  u32 pair[CHUNKS][16];
  int2 origin;
  u32 buffer = 0;

  FN int row_of(int c) const { return origin.x + c / (BN / 64) * 64; }
  FN int column_of(int c) const { return origin.y + c % (BN / 64) * 64; }

  static FN void sync(u32 group) {
    if (STORE_ROWS == 16) __syncwarp();
    else asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory");
  }

  FN void store_tma(int c, u32 smem, const TensorMap& map, u32 group, u32 warp, u32 lane) {
    const u32 rows = smem + STAGING + (group * STORE_BUFS + buffer) * 8192 + warp * 2048;
    const bool issuer = STORE_ROWS == 16 || warp == 0;
    buffer = (buffer + 1) % STORE_BUFS;
    if (issuer) asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(STORE_BUFS - 1) : "memory");
    sync(group);
    UNROLL
    for (int q = 0; q < 4; ++q)  // 16 rows x 16 columns each
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       rows + lane % 16 * 128 + ((2 * q + lane / 16) ^ lane % 8) * 16),
                   "r"(pair[c][4 * q]), "r"(pair[c][4 * q + 1]), "r"(pair[c][4 * q + 2]), "r"(pair[c][4 * q + 3])
                   : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    sync(group);
    if (issuer && elect()) {
#if EVICT_FIRST
      asm volatile(
          "{ .reg .b64 p; createpolicy.fractional.L2::evict_first.b64 p, 1.0;"
          "  cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2}], [%3], p; }"
#else
      asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
#endif
          ::"l"(&map),
          "r"(column_of(c)), "r"(row_of(c) + 16 * warp), "r"(rows)
          : "memory");
      asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    }
  }

  FN void store_direct(int c, u16* C, int ldc, int M, int N, u32 warp, u32 lane) const {
    const bool inside = row_of(c) + 64 <= M && column_of(c) + 64 <= N;
    const int row = row_of(c) + 16 * warp + lane / 4, column = column_of(c) + 2 * (lane % 4);
    UNROLL
    for (int p = 0; p < 16; ++p) {
      const int i = row + 8 * (p % 2), j = column + 8 * (p / 2);
      u16* at = C + (long long)i * ldc + j;
      if (inside || (i < M && j + 1 < N)) *(u32*)at = pair[c][p];
      else if (i < M && j < N) *at = (u16)pair[c][p];
    }
  }
};

// ---- Kernel -----------------------------------------------------------------------------------

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if CLUSTER_M * CLUSTER_N > 1
    __cluster_dims__(CLUSTER, 1, 1)
#endif
        gemm(const __grid_constant__ TensorMap map_a, const __grid_constant__ TensorMap map_b,
             const __grid_constant__ TensorMap map_c, u16* C, int ldc, int M, int N, int K, float fp8_scale) {
  extern __shared__ __align__(1024) unsigned char shared[];
  const u32 smem = (u32)__cvta_generic_to_shared(shared);
  // The shuffle tells ptxas that the value is uniform, so descriptors stay in uniform registers.
  const u32 cta_warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);
  const u32 group = cta_warp / 4, warp = cta_warp % 4, lane = threadIdx.x % 32;
  const u32 rank = blockIdx.x % CLUSTER, first_tile = blockIdx.x / CLUSTER, stride = gridDim.x / CLUSTER;
  const Tiles tiles = {(M - 1u) / (BM * CLUSTER_M) + 1, (N - 1u) / (BN * CLUSTER_N) + 1, rank};
  const int k_blocks = (K - 1u) / BK + 1;

  if (cta_warp == 0 && elect()) {
    if (WATCHDOG && smem % 1024) asm volatile("brkpt;");
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map_a) : "memory");
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map_b) : "memory");
    if (EPILOGUE) asm volatile("prefetch.tensormap [%0];" ::"l"(&map_c) : "memory");
    for (int s = 0; s < STAGES; ++s) {
      mbar_init(smem + FULL + 8 * s, 1);
      mbar_init(smem + EMPTY + 8 * s, 4 * SHARERS * CLUSTER);  // every reading warp of the cluster
    }
    if (PINGPONG) mbar_init(smem + TURN, 4), mbar_init(smem + TURN + 8, 4);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  if (CLUSTER > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  if (PDL) asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");

  if (SPECIALIZE && group == CONSUMERS) {
    // ---- Producer ----
    if (SETMAXNREG) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGS));
    if (warp == 0 && elect()) {
      Ring ring;
      for (u32 tile = first_tile; tile < tiles.count(); tile += stride) {
        const int2 origin = tiles.origin(tile);
        _Pragma("unroll 1") for (int kb = 0; kb < k_blocks; ++kb) fill_slot(smem, ring, map_a, map_b, origin, kb, rank);
      }
      await_last_releases(smem, ring);
    }
  } else {
    // ---- Consumers ----
    if (SETMAXNREG) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGS));

#if !SPECIALIZE  // Warp 0 walks the producer's loop one step at a time, STAGES slots ahead.
    Ring ahead;
    u32 ahead_tile = first_tile;
    int ahead_kb = 0;
    int2 ahead_origin = tiles.origin(first_tile);
    auto load_ahead = [&] {
      if (cta_warp != 0 || ahead_tile >= tiles.count()) return;
      Ring at = ahead;
      if (elect()) fill_slot(smem, at, map_a, map_b, ahead_origin, ahead_kb, rank);
      __syncwarp();
      ahead.next();
      if (++ahead_kb == k_blocks) {
        ahead_kb = 0, ahead_tile += stride;
        if (ahead_tile < tiles.count()) ahead_origin = tiles.origin(ahead_tile);
      }
    };
    for (int s = 0; s < STAGES; ++s) load_ahead();
#endif

    auto release = [&](u32 stage) {
      if (CLUSTER == 1 && lane == 0) mbar_arrive(smem + EMPTY + 8 * stage);
      if (CLUSTER > 1 && lane < CLUSTER) mbar_arrive_at(smem + EMPTY + 8 * stage, lane);
#if !SPECIALIZE
      load_ahead();
#endif
    };

    const u32 first_row = PINGPONG ? 0 : group * SLABS * 64;
    Ring ring;
    Output out;
    bool deferred = false;        // `out` holds a tile that is not stored yet
    u32 turn_parity = group ^ 1;  // consumer 0 goes first
    if (PINGPONG) ring.skip(group * k_blocks);

    for (u32 tile = first_tile + (PINGPONG ? group * stride : 0); tile < tiles.count();
         tile += PINGPONG ? 2 * stride : stride) {
      float acc[SLABS][BN / 2];  // not zeroed: the first wgmma overwrites it
#if PROMOTE
      float sum[SLABS][BN / 2] = {};
#else
      auto& sum = acc;
#endif
      if (PINGPONG) mbar_wait(smem + TURN + 8 * group, turn_parity), turn_parity ^= 1;

      u32 previous = 0;
      int2 origin;
      _Pragma("unroll 1") for (int kb = 0; kb < k_blocks; ++kb) {
        const u32 b = address_field(smem + A_BYTES) + ring.stage * (STAGE_BYTES / 16);
        const u32 a = address_field(smem + first_row * 128) + ring.stage * (STAGE_BYTES / 16);
        const int summed = kb % (PROMOTE ? PROMOTE : 1u << 31);  // K blocks already in `acc`
        mbar_wait(smem + FULL + 8 * ring.stage, ring.phase);
        wgmma_fence();
        UNROLL
        for (int k = 0; k < 4; ++k) {
          UNROLL
          for (int s = 0; s < SLABS; ++s)
            wgmma(acc[s], Operand<A_MN>::descriptor(a, s * 8192 + k * Operand<A_MN>::K_STEP),
                  Operand<B_MN>::descriptor(b, k * Operand<B_MN>::K_STEP), k > 0 || summed > 0);
        }
        wgmma_commit();
        wgmma_wait<IN_FLIGHT>();
        if (!IN_FLIGHT) release(ring.stage);
        else if (kb > 0) release(previous);
        previous = ring.stage;
        ring.next();
#if PROMOTE
        if (summed == PROMOTE - 1 || kb == k_blocks - 1) {
          wgmma_wait<0>();
          pin(acc);
          UNROLL
          for (int s = 0; s < SLABS; ++s) {
            UNROLL
            for (int i = 0; i < BN / 2; ++i) sum[s][i] += acc[s][i];
          }
        }
#endif
        if (kb == 0) {  // two divisions: here they hide behind wgmma, between tiles they would not
          u32 not_hoisted = tile;
          asm volatile("" : "+r"(not_hoisted));
          origin = tiles.origin(not_hoisted);
        }
        if (EPILOGUE == 2 && deferred && kb < CHUNKS) {  // one chunk per K block; the last takes the rest
          UNROLL
          for (int c = 0; c < CHUNKS; ++c)
            if (c == kb || (c > kb && kb == k_blocks - 1)) out.store_tma(c, smem, map_c, group, warp, lane);
        }
      }

      if (PINGPONG) {  // hand over while the last group still runs, and step over the other's slots
        if (lane == 0) mbar_arrive(smem + TURN + 8 * (group ^ 1));
        ring.skip(k_blocks);
      }
      out.origin = make_int2(origin.x + first_row, origin.y);
      if (IN_FLIGHT) wgmma_wait<0>(), release(previous);
      pin(sum);

      UNROLL
      for (int c = 0; c < CHUNKS; ++c) {
        const float* from = &sum[c / (BN / 64)][c % (BN / 64) * 32];
        const float scale = DTYPE == 2 ? fp8_scale : 1.0f;
        UNROLL
        for (int p = 0; p < 16; ++p) out.pair[c][p] = pack(from[2 * p] * scale, from[2 * p + 1] * scale);
        if (EPILOGUE == 0) out.store_direct(c, C, ldc, M, N, warp, lane);
        if (EPILOGUE == 1) out.store_tma(c, smem, map_c, group, warp, lane);
      }
      deferred = true;
    }

    if (EPILOGUE == 2 && deferred) {
      UNROLL
      for (int c = 0; c < CHUNKS; ++c) out.store_tma(c, smem, map_c, group, warp, lane);
    }
    if (EPILOGUE) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");  // staging must outlive its readers
#if !SPECIALIZE
    if (cta_warp == 0 && elect()) await_last_releases(smem, ahead);
#endif
  }
}
