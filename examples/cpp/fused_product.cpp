// silu(a @ b + bias) in one kernel, twice: as a sequential program that Hocket schedules, and with its roles written
// out.
//
// With a GPU it runs there. Without one it runs on the interpreter, or as HOCKET_BACKEND says, and is compiled for an
// H100 all the same. Given the name of a .cubin file, it exports the first kernel too.
#include <cstdio>

#include "tensor.hpp"

namespace {

constexpr int kTileM = 128;
constexpr int kTileN = 256;
constexpr int kTileK = 64;
const ct::LoadOptions kZeroPadded{.padding_mode = ct::PaddingMode::Zero};

// Any function can be part of a kernel.
void finish_tile(const ct::Tile& product, ct::Array bias, ct::Array out, const ct::Tile& i, const ct::Tile& j) {
  const ct::Tile x = product + ct::load(bias, {j}, {kTileN}, kZeroPadded);
  ct::store(out, {i, j}, (x * ct::sigmoid(x)).astype(out.dtype()));
}

const auto sequential =
    ct::kernel("fused_product", {"a", "b", "bias", "out"}, [](ct::Array a, ct::Array b, ct::Array bias, ct::Array out) {
      const ct::Tile i = ct::bid(0);
      const ct::Tile j = ct::bid(1);
      ct::Tile acc = ct::zeros({kTileM, kTileN}, ct::float32);
      for (const ct::Tile k : ct::range(ct::cdiv(a.shape(1), kTileK))) {
        const ct::Tile x = ct::load(a, {i, k}, {kTileM, kTileK}, kZeroPadded);
        const ct::Tile y = ct::load(b, {k, j}, {kTileK, kTileN}, kZeroPadded);
        acc = ct::mma(x, y, acc);
      }
      finish_tile(acc, bias, out, i, j);
    });

const auto with_roles =
    ct::kernel("with_roles", {"a", "b", "bias", "out"}, [](ct::Array a, ct::Array b, ct::Array bias, ct::Array out) {
      const ct::BlockOrder bands{.band = 16};  // blocks that run together then share data in L2
      const ct::Tile steps = ct::cdiv(a.shape(1), kTileK);
      const ct::Channel operands = ct::channel(4, {.name = "operands"});

      ct::role("producer", [&] {
        for (const auto [i, j, _] : ct::blocks(bands)) {
          for (const ct::Tile k : ct::range(steps)) {
            operands.put({ct::load_async(a, {i, k}, {kTileM, kTileK}, kZeroPadded),
                          ct::load_async(b, {k, j}, {kTileK, kTileN}, kZeroPadded)});
          }
        }
      });

      ct::role("consumer", {.warp_groups = 2}, [&] {
        for (const auto [i, j, _] : ct::blocks(bands)) {
          ct::Future acc = ct::zeros({kTileM, kTileN}, ct::float32);
          for (const ct::Tile k : ct::range(steps)) {
            const auto [x, y] = operands.get<2>();
            const ct::Future previous = acc;
            acc = ct::mma_async(x, y, acc);
            previous.wait();  // the tensor cores already have this step's product to go on with
            ct::if_(k > 0, [&] { operands.consumed(); });  // the previous step's slot
          }
          const ct::Tile product = acc.wait();
          ct::if_(steps > 0, [&] { operands.consumed(); });
          finish_tile(product, bias, out, i, j);
        }
      });
    });

}  // namespace

int main(int argc, char** argv) try {
  const int m = 200;
  const int n = 272;
  const int k = 336;
  Tensor a({m, k}, 1);
  Tensor b({k, n}, 2);
  Tensor bias({n}, 3);

  std::vector<double> expected;
  for (int i = 0; i < m * n; ++i) {
    double x = bias[i % n];
    for (int l = 0; l < k; ++l) x += a[(i / n * k) + l] * b[(l * n) + (i % n)];
    expected.push_back(x / (1 + std::exp(-x)));
  }

  int wrong = 0;
  for (const auto& kernel : {sequential, with_roles}) {
    Tensor out({m, n}, 4);
    ct::launch(nullptr, {ct::cdiv(m, kTileM), ct::cdiv(n, kTileN)}, kernel, {a, b, bias, out});
    out.fetch();
    for (int i = 0; i < m * n; ++i) wrong += is_close(out[i], expected[i]) ? 0 : 1;
    std::printf("%s\n\n", ct::compile(kernel, {a, b, bias, out}).report.text.c_str());
  }
  std::printf("On the %s, %d of %d elements are wrong.\n", uses_gpu() ? "GPU" : "CPU", wrong, 2 * m * n);

  if (Tensor out({m, n}, 4); argc > 1) ct::export_kernel(sequential, {a, b, bias, out}, argv[1]);
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
