// softmax.py defines Logit, kCapped, kAlgebraic, kLimit, kScale and kShift ahead of this file.
using Vec = at::vec::Vectorized<float>;
using at::vec::fmadd;

// The cap and the exponential each take a sweep of their own over a block. Chained in one sweep,
// they are too long for the processor to overlap one vector's work with the next one's.
constexpr int64_t kBlock = 1024;

// Calls visit(offset, count) for each vector's worth of `length` values.
template <typename Visit> inline void sweep(int64_t length, Visit visit) {
  int64_t i = 0;
  for (; i + Vec::size() <= length; i += Vec::size()) visit(i, Vec::size());
  if (i < length) visit(i, length - i);
}

inline Vec load(const Logit* from, int64_t count) {
  return at::vec::convert<float>(at::vec::Vectorized<Logit>::loadu(from, count));
}

// exp(x) = 2^n exp(r), with the coefficients of PyTorch's exp_u20 in two thirds of its operations.
inline Vec exp_of(Vec x) {
  x = at::vec::clamp(x, Vec(-88), Vec(80));  // at -88, the bits of 2^n are those of zero
  // Adding this rounds to a whole number, and leaves 2^n's exponent in the lowest bits.
  const Vec rounder(0x1.8p23f + 127);
  Vec rounded = fmadd(x, Vec(M_LOG2E), rounder), r = fmadd(rounded - rounder, Vec(-M_LN2), x);
  Vec series(0.00828929059f);
  for (float c : {0.0418978221f, 0.166676521f, 0.499991506f, 0.999999701f, 1.f})
    series = fmadd(series, r, Vec(c));
  auto power = at::vec::cast<int32_t>(rounded) << at::vec::Vectorized<int32_t>(23);
  return series * at::vec::cast<float>(power);
}

// tanh(u) = 2 sigmoid(2u) - 1, and a sigmoid costs a fraction of a tanh.
inline Vec sigmoid_of(Vec logit) {
  if (kAlgebraic) {
    Vec u = fmadd(logit, Vec(1 / kScale), Vec(kShift / kScale));
    return fmadd(u / fmadd(u, u, Vec(1)).sqrt(), Vec(0.5f), Vec(0.5f));
  }
  return Vec(1) / (Vec(1) + exp_of(fmadd(logit, Vec(-2 / kScale), Vec(-2 * kShift / kScale))));
}
inline Vec cap_of(Vec sigmoid) { return at::vec::fmsub(sigmoid, Vec(2 * kLimit), Vec(kLimit)); }

extern "C" void kernel(Logit* logits, float* tops, float* totals, int64_t rows, int64_t length) {
  #pragma omp parallel for
  for (int64_t r = 0; r < rows; r++) {
    Logit* row = logits + r * length;

    Vec top(-INFINITY);  // it may miss a NaN, which the total keeps
    sweep(length, [&](int64_t i, int64_t count) {
      top = Vec::set(top, at::vec::clamp_min(load(row + i, count), top), count);
    });
    top = Vec(at::vec::vec_reduce_all<float>(
        [](Vec& a, Vec& b) { return at::vec::maximum(a, b); }, top));
    if (kCapped) top = cap_of(sigmoid_of(top));

    Vec total(0);
    for (int64_t start = 0; start < length; start += kBlock) {
      Logit* block = row + start;
      const int64_t size = std::min(kBlock, length - start);
      alignas(64) float sigmoids[kBlock];
      if (kCapped) sweep(size, [&](int64_t i, int64_t count) {
        sigmoid_of(load(block + i, count)).store(sigmoids + i);
      });
      sweep(size, [&](int64_t i, int64_t count) {
        __builtin_prefetch(block + length + i, 0, 2);  // the next row arrives in the meantime
        Vec capped = load(block + i, count), slope(1);
        if (kCapped) {
          Vec sigmoid = Vec::loadu(sigmoids + i);
          capped = cap_of(sigmoid);
          slope = sigmoid * (Vec(1) - sigmoid);
          if (kAlgebraic) slope = slope * Vec(2) * at::vec::clamp_min(slope, Vec(0)).sqrt();
          slope = slope * Vec(4 * kLimit / kScale);
        }
        Vec exponential = exp_of(capped - top);
        total = Vec::set(total, total + exponential, count);
        at::vec::convert<Logit>(exponential * slope).store(block + i, count);
      });
    }
    top.store(tops + r, 1);
    totals[r] = at::vec::vec_reduce_all<float>([](Vec& a, Vec& b) { return a + b; }, total);
  }
}
