// The updates of `optim/cautious_adam.py` and `optim/normuon.py`. Their state is float32.

KERNEL cautious_adam(const Tensor& weights, const Tensor& grad, const Tensor& means,
                     const Tensor& powers, float step_size, float decay, float mean_weight,
                     float power_weight, float eps) {
  constexpr Int kBlock = 2048;
  share(round_up(weights.width(), kBlock) / kBlock, [=](auto next) {
    Floats w(kBlock), g(kBlock);
    for (Int start; (start = kBlock * next()) < weights.width();) {
      const Int count = std::min(kBlock, weights.width() - start);
      float *mean = means.floats({}) + start, *power = powers.floats({}) + start;
      weights.load({}, w, start, count), grad.load({}, g, start, count);
#pragma omp simd
      for (Int n = 0; n < count; n++) {
        mean[n] += mean_weight * (g[n] - mean[n]);
        power[n] += power_weight * (g[n] * g[n] - power[n]);
        const float delta = step_size * mean[n] / (std::sqrt(power[n]) + eps);
        w[n] = w[n] - delta - (delta * w[n] > 0 ? decay * w[n] : 0), g[n] = 0;
      }
      weights.store({}, w, start, count), grad.store({}, g, start, count);
    }
  });
}

// Calls work(matrix, scratch) for each matrix of a bank, with room for two rows in `scratch`.
template <typename Work> void each_matrix(const Tensor& bank, Work work) {
  share(bank.size[1], [&](auto next) {
    Floats scratch(2 * bank.width());
    for (Int matrix; (matrix = next()) < bank.size[1];) work(matrix, scratch.data);
  });
}

// Leaves in `out` each matrix's Nesterov mean, divided by `margin` times its norm plus `eps`.
KERNEL normuon_before(const Tensor& grad, const Tensor& momentum, const Tensor& out, float beta,
                      float margin, float eps) {
  const Int rows = grad.size[2], width = grad.width();
  each_matrix(grad, [=](Int matrix, float* g) {
    double squares = 0;
    float* zeros = g + width;
    for (Index at{0, matrix, 0}; at.k < rows; at.k++) {
      float* m = momentum.floats(at);
      grad.load(at, g), grad.store(at, zeros);
#pragma omp simd
      for (Int n = 0; n < width; n++)
        m[n] += (1 - beta) * (g[n] - m[n]), g[n] += beta * (m[n] - g[n]);
      squares += dot(g, g, width);
      out.store(at, g);
    }
    const float gain = 1 / (margin * std::sqrt(squares) + eps);
    for (Index at{0, matrix, 0}; at.k < rows; at.k++) {
      out.load(at, g);
      for (Int n = 0; n < width; n++) g[n] *= gain;
      out.store(at, g);
    }
  });
}

// Evens out the rows of each direction, and takes the step.
KERNEL normuon_after(const Tensor& direction, const Tensor& row_power, const Tensor& masters,
                     const Tensor& weights, const Tensor& gains, float lr, float decay,
                     float row_weight) {
  const Int rows = direction.size[2], width = direction.width();
  const uint32_t kept_bits = weights.bfloat16 ? 0xffff0000 : 0xffffffff;
  const auto scale = [=](Index at) {
    return 1 / std::sqrt(std::max(*row_power.floats(at), 1e-10f));
  };
  each_matrix(direction, [=](Int matrix, float* d) {
    double before = 0, after = 0;
    for (Index at{0, matrix, 0}; at.k < rows; at.k++) {
      direction.load(at, d);
      const float squares = dot(d, d, width);
      *row_power.floats(at) += row_weight * (squares / width - *row_power.floats(at));
      before += squares, after += squares * scale(at) * scale(at);
    }
    const float restore = std::sqrt(before) / std::max(std::sqrt(after), 1e-10);
    const float rate = lr * *gains.floats({0, matrix, 0}), shrink = decay * lr;
    for (Index at{0, matrix, 0}; at.k < rows; at.k++) {
      float *__restrict master = masters.floats(at), gain = scale(at) * restore;
      direction.load(at, d);
      for (Int n = 0; n < width; n++) {
        const float delta = gain * d[n], old = master[n];
        master[n] = old - rate * (delta + (delta * old >= 0 ? shrink * old : 0));
        d[n] = bits_as<float>(bits_as<uint32_t>(master[n]) & kept_bits);
      }
      weights.store(at, d);
    }
  });
}
