// The functions of `layers.py`, and their gradients.

inline float inverse_rms(const float* x, Int width, float eps) {
  return 1 / std::sqrt(dot(x, x, width) / width + eps);
}

inline void normalize(float* x, Int width, float eps) {
  const float gain = inverse_rms(x, width, eps);
  for (Int n = 0; n < width; n++) x[n] *= gain;
}

// Turns the gradient `d` of the normalized x into that of x.
inline void normalize_backward(const float* x, float* d, Int width, float eps) {
  const float gain = inverse_rms(x, width, eps), along = dot(x, d, width) * gain * gain / width;
  for (Int n = 0; n < width; n++) d[n] = gain * (d[n] - along * x[n]);
}

KERNEL rms_norm(const Tensor& input, const Tensor& out, float eps) {
  each_row(input, 1, [=](Index at, float* x) {
    input.load(at, x);
    normalize(x, input.width(), eps);
    out.store(at, x);
  });
}

KERNEL rms_norm_backward(const Tensor& input, const Tensor& d_out, const Tensor& out, float eps) {
  each_row(input, 2, [=](Index at, float* x) {
    float* d = x + input.width();
    input.load(at, x), d_out.load(at, d);
    normalize_backward(x, d, input.width(), eps);
    out.store(at, d);
  });
}

KERNEL add_and_norm(const Tensor& stream, const Tensor& branch, const Tensor& sum,
                    const Tensor& normed, float scale, float eps) {
  const Int width = stream.width();
  each_row(stream, 2, [=](Index at, float* x) {
    float* y = x + width;
    stream.load(at, x), branch.load(at, y);
    for (Int n = 0; n < width; n++) x[n] += scale * y[n];
    sum.store(at, x);
    normalize(x, width, eps);
    normed.store(at, x);
  });
}

KERNEL add_and_norm_backward(const Tensor& sum, const Tensor& d_sum, const Tensor& d_normed,
                             const Tensor& d_stream, const Tensor& d_branch, float scale,
                             float eps) {
  const Int width = sum.width();
  each_row(sum, 2, [=](Index at, float* x) {
    float* d = x + width;
    sum.load(at, x), d_normed.load(at, d);
    normalize_backward(x, d, width, eps);
    d_sum.load(at, x);
    for (Int n = 0; n < width; n++) d[n] += x[n], x[n] = scale * d[n];
    d_stream.store(at, d), d_branch.store(at, x);
  });
}

KERNEL row_norms(const Tensor& input, const Tensor& out) {
  each_row(input, 1, [=](Index at, float* x) {
    input.load(at, x);
    *out.floats(at) = std::sqrt(dot(x, x, input.width()));
  });
}

// table[ids[r]] += rows[r], on one thread, since ids repeat.
KERNEL add_rows(const Tensor& table, const Tensor& ids, const Tensor& rows) {
  const Int width = table.width();
  Floats sum(width), row(width);
  for (Int r = 0; r < ids.width(); r++) {
    const Index at{0, 0, static_cast<Int*>(ids.data)[r]};
    table.load(at, sum), rows.load({0, 0, r}, row);
    for (Int n = 0; n < width; n++) sum[n] += row[n];
    table.store(at, sum);
  }
}

// Turns each channel of the first half with its twin in the second. A `sign` of -1 turns back.
KERNEL rotate(const Tensor& input, const Tensor& cos, const Tensor& sin, const Tensor& out,
              float sign) {
  const Int half = input.width() / 2;
  each_row(input, 1, [=](Index at, float* x) {
    const float *c = cos.floats(at), *s = sin.floats(at);
    input.load(at, x);
#pragma omp simd
    for (Int n = 0; n < half; n++) {
      const float a = x[n], b = x[half + n], turn = sign * s[n];
      x[n] = a * c[n] + b * turn, x[half + n] = b * c[n] - a * turn;
    }
    out.store(at, x);
  });
}

KERNEL relu2(const Tensor& input, const Tensor& out) {
  const Int width = input.width();
  each_row(input, 1, [=](Index at, float* x) {
    input.load(at, x);
    for (Int n = 0; n < width; n++) x[n] = x[n] < 0 ? 0 : x[n] * x[n];
    out.store(at, x);
  });
}

// From the result, which the next matmul keeps anyway, so that the input need not be kept.
KERNEL relu2_backward(const Tensor& result, const Tensor& d_out, const Tensor& out) {
  const Int width = result.width();
  each_row(result, 2, [=](Index at, float* y) {
    float* d = y + width;
    result.load(at, y), d_out.load(at, d);
    for (Int n = 0; n < width; n++) d[n] *= 2 * std::sqrt(y[n]);
    out.store(at, d);
  });
}
