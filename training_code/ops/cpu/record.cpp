// The functions of `modded/parts.py` and `modded/rotary.py`, and their gradients.

KERNEL weighted_sum(const Tensor& weights, const Tensor& a, const Tensor& b, const Tensor& c,
                    const Tensor& out) {
  const Int width = a.width();
  const float *w = weights.floats({}), wa = w[0], wb = w[1], wc = w[2];
  each_row(a, 3, [=](Index at, float* x) {
    float *y = x + width, *z = y + width;
    a.load(at, x), b.load(at, y), c.load(at, z);
    for (Int n = 0; n < width; n++) x[n] = wa * x[n] + wb * y[n] + wc * z[n];
    out.store(at, x);
  });
}

// For one term. `d_weight` gets each row's part of the weight's gradient.
KERNEL weighted_sum_backward(const Tensor& term, const Tensor& d_out, const Tensor& d_term,
                             const Tensor& d_weight, float weight) {
  const Int width = term.width();
  each_row(term, 2, [=](Index at, float* x) {
    float* d = x + width;
    term.load(at, x), d_out.load(at, d);
    *d_weight.floats(at) = dot(x, d, width);
    for (Int n = 0; n < width; n++) d[n] *= weight;
    d_term.store(at, d);
  });
}

// A row of `values` holds all of a token's heads. `weight` is [heads, channels] in float32.
inline float sigmoid_of(const Tensor& weight, Int head, const float* channels) {
  return 1 / (1 + exp_of(-dot(weight.floats({0, 0, head}), channels, weight.width())));
}

KERNEL gate(const Tensor& values, const Tensor& input, const Tensor& weight, const Tensor& out,
            float gain) {
  const Int heads = weight.size[2], size = values.width() / heads;
  each_row(values, 2, [=](Index at, float* v) {
    float* x = v + values.width();
    values.load(at, v), input.load(at, x, 0, weight.width());
    for (Int h = 0; h < heads; h++) {
      const float share = gain * sigmoid_of(weight, h, x);
      for (Int n = h * size; n < (h + 1) * size; n++) v[n] *= share;
    }
    out.store(at, v);
  });
}

// `d_weight` gets each token's part of the weight's gradient.
KERNEL gate_backward(const Tensor& values, const Tensor& input, const Tensor& weight,
                     const Tensor& d_out, const Tensor& d_values, const Tensor& d_input,
                     const Tensor& d_weight, float gain) {
  const Int width = values.width(), heads = weight.size[2], size = width / heads;
  const Int channels = weight.width();
  each_row(values, 4, [=](Index at, float* v) {
    float *x = v + width, *d = x + width, *d_x = d + width;
    values.load(at, v), input.load(at, x, 0, channels), d_out.load(at, d);
    std::fill_n(d_x, channels, 0.f);
    for (Int h = 0; h < heads; h++) {
      const float sigmoid = sigmoid_of(weight, h, x), *w = weight.floats({0, 0, h});
      const float d_logit = dot(v + h * size, d + h * size, size) * gain * sigmoid * (1 - sigmoid);
      float* d_w = d_weight.floats(at) + h * channels;
#pragma omp simd
      for (Int n = 0; n < channels; n++) d_x[n] += d_logit * w[n], d_w[n] = d_logit * x[n];
      for (Int n = h * size; n < (h + 1) * size; n++) d[n] *= gain * sigmoid;
    }
    d_values.store(at, d), d_input.store(at, d_x);
  });
}

// The tables are [T, 1, P, d] in float32. A `sign` of -1 turns back.
inline void turn(float* x, Index at, const Tensor& cos, const Tensor& sin, float sign) {
  const Index position{at.j, 0, uint32_t(at.k) % uint32_t(cos.size[2])};
  const float *__restrict c = cos.floats(position), *__restrict s = sin.floats(position);
  for (Int n = 0, width = cos.width(); n < width; n += 2) {
    const float a = x[n], b = x[n + 1];
    x[n] = a * c[n] + b * sign * s[n], x[n + 1] = b * c[n + 1] + a * sign * s[n + 1];
  }
}

KERNEL norm_and_turn(const Tensor& input, const Tensor& cos, const Tensor& sin, const Tensor& out,
                     float eps) {
  each_row(input, 1, [=](Index at, float* x) {
    input.load(at, x);
    normalize(x, input.width(), eps);
    turn(x, at, cos, sin, 1);
    out.store(at, x);
  });
}

KERNEL norm_and_turn_backward(const Tensor& input, const Tensor& cos, const Tensor& sin,
                              const Tensor& d_out, const Tensor& out, float eps) {
  each_row(input, 2, [=](Index at, float* x) {
    float* d = x + input.width();
    input.load(at, x), d_out.load(at, d);
    turn(d, at, cos, sin, -1);
    normalize_backward(x, d, input.width(), eps);
    out.store(at, d);
  });
}
