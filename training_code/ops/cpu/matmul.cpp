// Matmuls in float32, for attention and for processors that torch's BLAS library serves badly.
constexpr Int kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2;  // a tile fills the registers

struct Matrix {
  float* data;
  Int row, column = 1;  // strides
  float& operator()(Int i, Int j) const { return data[i * row + j * column]; }
  Matrix from(Int i, Int j) const { return {&(*this)(i, j), row, column}; }
  Matrix transposed() const { return {data, column, row}; }
};

template <Int kRows, Int kVectors>
__attribute__((noinline)) void tile(Matrix a, Matrix b, Matrix c, Int depth, bool add) {
  Vector sums[kRows][kVectors] = {};
  for (Int k = 0; k < depth; k++) {
    const Vector* right = (Vector*)&b(k, 0);
#pragma GCC unroll 8
    for (Int i = 0; i < kRows; i++)
#pragma GCC unroll 8
      for (Int j = 0; j < kVectors; j++) sums[i][j] += a(i, k) * right[j];
  }
#pragma GCC unroll 8
  for (Int i = 0; i < kRows; i++) {
    Vector* out = (Vector*)&c(i, 0);
#pragma GCC unroll 8
    for (Int j = 0; j < kVectors; j++) out[j] = add ? out[j] + sums[i][j] : sums[i][j];
  }
}

// c = a b, or c += a b. The rows of b and c are contiguous, and a whole number of vectors long.
template <Int kVectors = kTileVectors>
void multiply(Matrix a, Matrix b, Matrix c, Int rows, Int columns, Int depth, bool add) {
  Int j = 0;
  for (; j + kVectors * kLanes <= columns; j += kVectors * kLanes) {
    Int i = 0;
    for (; i + kTileRows <= rows && rows - i != 8; i += kTileRows)
      tile<kTileRows, kVectors>(a.from(i, 0), b.from(0, j), c.from(i, j), depth, add);
    for (; i + 4 <= rows; i += 4)
      tile<4, kVectors>(a.from(i, 0), b.from(0, j), c.from(i, j), depth, add);
    for (; i < rows; i++) tile<1, kVectors>(a.from(i, 0), b.from(0, j), c.from(i, j), depth, add);
  }
  if constexpr (kVectors > 1)
    if (j < columns)
      multiply<kVectors - 1>(a, b.from(0, j), c.from(0, j), rows, columns - j, depth, add);
}

// Into contiguous rows, from a matrix that has them or from its transpose.
inline void copy(Matrix from, Matrix to, Int rows, Int columns) {
  if (from.column == 1) {
    for (Int i = 0; i < rows; i++) copy(&from(i, 0), &to(i, 0), columns);
    return;
  }
  const Int whole_rows = from.row == 1 ? rows / 4 * 4 : 0, whole_columns = columns / 4 * 4;
  for (Int j = 0; j < whole_columns; j += 4)
    for (Int i = 0; i < whole_rows; i += 4) {
      Four in[4];
      for (Int n = 0; n < 4; n++) in[n] = *(Four*)&from(i, j + n);
      for (Int n = 0; n < 4; n++)
        *(Four*)&to(i + n, j) = Four{in[0][n], in[1][n], in[2][n], in[3][n]};
    }
  for (Int i = 0; i < rows; i++)
    for (Int j = i < whole_rows ? whole_columns : 0; j < columns; j++) to(i, j) = from(i, j);
}

// out = a b, or out += a b, for a batch. The rows of `out` are a multiple of 16 long.
KERNEL matmul(const Tensor& a, const Tensor& b, const Tensor& out, Int add) {
  constexpr Int kPanel = kTileVectors * kLanes, kDepth = 128, kColumns = 128;
  const Int rows = out.size[2], columns = out.width(), depth = a.width();
  const Int across = round_up(columns, kColumns) / kColumns, batch = out.size[1];
  // Tall blocks repay the copy of b best, but threads need several tasks.
  const Int down = std::max(rows / 384, batch * across < 4 ? Int{2} : Int{1});
  const Int block_rows = round_up(round_up(rows, down) / down, kTileRows);
  share(batch * down * across, [&](auto next) {
    Floats panel(kDepth * kPanel), left(a.stride[3] == 1 ? 0 : kDepth * (block_rows + 16));
    for (Int task; (task = next()) < batch * down * across;) {
      const auto matrix = [&](const Tensor& t) {
        return Matrix{t.floats({0, task / across / down, 0}), t.stride[2], t.stride[3]};
      };
      const Int i = task / across % down * block_rows, height = std::min(block_rows, rows - i);
      const Int first = task % across * kColumns, last = std::min(first + kColumns, columns);
      for (Int k = 0; k < depth && height > 0; k += kDepth) {
        const Int steps = std::min(kDepth, depth - k);
        Matrix block = matrix(a).from(i, k);
        if (block.column != 1) {
          copy(block.transposed(), {left, block_rows + 16}, steps, height);
          block = {left, 1, block_rows + 16};
        }
        for (Int j = first; j < last; j += kPanel) {
          const Int width = std::min(kPanel, last - j);
          copy(matrix(b).from(k, j), {panel, kPanel}, steps, width);
          multiply(block, {panel, kPanel}, matrix(out).from(i, j), height, width, steps, add || k);
        }
      }
    }
  });
}
