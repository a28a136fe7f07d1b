// Attention with an online softmax, as one sequential program. Hocket makes the roles and overlaps the two products.
//
// With a GPU it runs there. Without one it runs on the interpreter, or as HOCKET_BACKEND says, and is compiled for an
// H100 all the same.
#include <cstdio>
#include <limits>
#include <numbers>

#include "tensor.hpp"

namespace {

constexpr int kRows = 128;     // of queries, in a block
constexpr int kColumns = 128;  // of keys, in a step
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The arrays are (heads, positions, width).
const auto attention = ct::kernel(
    "attention", {"q", "k", "v", "out", "scale"},
    [](ct::Array q, ct::Array k, ct::Array v, ct::Array out, ct::Scalar<float> scale, ct::Constant<int> width,
       ct::Constant<bool> causal) {
      const ct::Tile block = ct::bid(0);
      const ct::Tile head = ct::bid(1);
      const auto load = [&](ct::Array array, const ct::Tile& index, int positions) {
        return ct::load(array, {head, index, 0}, {1, positions, width}, {.padding_mode = ct::PaddingMode::Zero})
            .reshape({positions, width});
      };

      const ct::Tile queries = load(q, block, kRows);
      const ct::Tile rows = block * kRows + ct::arange(kRows, ct::int32).reshape({kRows, 1});
      const ct::Tile end = causal ? ct::minimum(k.shape(1), (block + 1) * kRows) : k.shape(1);

      // The loop carries these three, since it assigns them.
      ct::Tile highest = ct::full({kRows, 1}, -kInfinity, ct::float32);
      ct::Tile total = ct::zeros({kRows, 1}, ct::float32);
      ct::Tile acc = ct::zeros({kRows, width}, ct::float32);
      for (const ct::Tile j : ct::range(ct::cdiv(end, kColumns))) {
        const ct::Tile columns = j * kColumns + ct::arange(kColumns, ct::int32).reshape({1, kColumns});
        ct::Tile visible = columns < k.shape(1);
        if (causal) visible &= columns <= rows;

        ct::Tile scores = ct::mma(queries, load(k, j, kColumns).transpose(), ct::zeros({kRows, kColumns}, ct::float32));
        scores = ct::where(visible, scores * (scale * std::numbers::log2e), -kInfinity);
        const ct::Tile raised = ct::maximum(highest, ct::max(scores, 1, {.keepdims = true}));
        const ct::Tile weights = ct::exp2(scores - raised, {.flush_to_zero = true});
        const ct::Tile decay = ct::exp2(highest - raised, {.flush_to_zero = true});

        total = total * decay + ct::sum(weights, 1, {.keepdims = true});
        acc = ct::mma(weights.astype(v.dtype()), load(v, j, kColumns), acc * decay);
        highest = raised;
      }
      ct::store(out, {head, block, 0}, (acc / total).astype(out.dtype()).reshape({1, kRows, width}));
    });

constexpr int kHeads = 2;
constexpr int kLength = 300;
constexpr int kWidth = 64;
constexpr float kScale = 0.5F;

// Of one row of the result, the elements that differ from the definition.
int wrong_in_row(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out, int row, bool causal) {
  const int first = row / kLength * kLength;
  std::vector<double> sums(kWidth);
  double total = 0;
  for (int column = first; column < (causal ? row + 1 : first + kLength); ++column) {
    double score = 0;
    for (int i = 0; i < kWidth; ++i) score += q[(row * kWidth) + i] * k[(column * kWidth) + i];
    const double weight = std::exp(kScale * score);
    total += weight;
    for (int i = 0; i < kWidth; ++i) sums[i] += weight * v[(column * kWidth) + i];
  }
  int wrong = 0;
  for (int i = 0; i < kWidth; ++i) wrong += is_close(out[(row * kWidth) + i], sums[i] / total) ? 0 : 1;
  return wrong;
}

}  // namespace

int main() try {
  const ct::Shape shape{kHeads, kLength, kWidth};
  Tensor q(shape, 1);
  Tensor k(shape, 2);
  Tensor v(shape, 3);

  int wrong = 0;
  for (const bool causal : {false, true}) {
    Tensor out(shape, 4);
    ct::launch(nullptr, {ct::cdiv(kLength, kRows), kHeads}, attention, {q, k, v, out, kScale, kWidth, causal});
    out.fetch();
    for (int row = 0; row < kHeads * kLength; ++row) wrong += wrong_in_row(q, k, v, out, row, causal);
    if (causal)
      std::printf("%s\n\n", ct::compile(attention, {q, k, v, out, kScale, kWidth, causal}).report.text.c_str());
  }
  std::printf("On the %s, %d of %d elements are wrong.\n", uses_gpu() ? "GPU" : "CPU", wrong,
              2 * kHeads * kLength * kWidth);
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
