// `softmax_slopes_` of `softmax.py`. A `limit` of 0 is no cap.
KERNEL softmax_slopes(const Tensor& logits, const Tensor& tops, const Tensor& totals, float limit,
                      float scale, float shift, Int algebraic) {
  // The cap and the exponential each take a sweep of their own over a block. Chained in one sweep,
  // they are too long for the processor to overlap one vector's work with the next one's.
  constexpr Int kBlock = 1024;
  const Int width = logits.width();
  const float gain = 1 / scale, offset = shift / scale, steepest = 4 * limit / scale;

  // Either cap is limit (2s - 1) for an s between 0 and 1. For tanh it is a sigmoid, and cheaper.
  const auto squash = [=](float* x, Int count) {
    if (algebraic)
      for (Int n = 0; n < count; n++) {
        const float u = x[n] * gain + offset;
        x[n] = 0.5f + 0.5f * u / std::sqrt(1 + u * u);
      }
    else
      for (Int n = 0; n < count; n++) x[n] = 1 / (1 + exp_of(x[n] * (-2 * gain) - 2 * offset));
  };

  each_row(logits, 0, [=](Index at, float*) {
    alignas(64) float x[kBlock];
    float top = -INFINITY, total = 0;
    for (Int start = 0; start < width; start += kBlock) {
      const Int count = std::min(kBlock, width - start);
      logits.load(at, x, start, count);
      top = std::max(top, largest(x, count));
    }
    if (limit) squash(&top, 1), top = 2 * limit * top - limit;

    for (Int start = 0; start < width; start += kBlock) {
      const Int count = std::min(kBlock, width - start);
      const auto sweep = [&](auto capped, auto slope) {
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (Int n = 0; n < count; n++) {
          const float exponential = exp_of(capped(x[n]) - top);
          sum += exponential, x[n] = exponential * slope(x[n]);
        }
        total += sum;
      };
      const auto cap = [=](float s) { return 2 * limit * s - limit; };
      logits.load(at, x, start, count);
      if (limit) squash(x, count);
      if (!limit)
        sweep([](float logit) { return logit; }, [](float) { return 1.f; });
      else if (algebraic)
        sweep(cap, [=](float s) {
          return 2 * steepest * s * (1 - s) * std::sqrt(std::abs(s * (1 - s)));
        });
      else
        sweep(cap, [=](float s) { return steepest * s * (1 - s); });
      logits.store(at, x, start, count);
    }
    *tops.floats(at) = top, *totals.floats(at) = total;
  });
}
