// Attention in which query t sees the keys from first[t] to t, and `first` never falls. Tensors are
// [batch, heads, tokens, head size]. A thread takes a whole head, a block of queries at a time.
constexpr Int kQueries = 32;

// One head of a tensor in float32, padded with zeros to whole blocks and vectors.
struct Head {
  const Int tokens, width;
  Floats memory;
  const Matrix rows;

  explicit Head(const Tensor& like)
      : tokens(round_up(like.size[2], kQueries)), width(round_up(like.width(), kLanes)),
        memory(tokens * width), rows{memory, width} {}

  void load(const Tensor& from, Int batch, Int head) {
    for (Int t = 0; t < from.size[2]; t++) from.load({batch, head, t}, &rows(t, 0));
  }
  void store(const Tensor& to, Int batch, Int head) const {
    for (Int t = 0; t < to.size[2]; t++) to.store({batch, head, t}, &rows(t, 0));
  }
  void clear() { std::fill_n(memory.data, tokens * width, 0.f); }
};

// A matrix with a column for each key. Rows are a little longer, or they would evict each other.
struct ByKey {
  Floats memory;
  const Matrix rows;
  ByKey(Int height, Int keys) : memory(height * (keys + 16)), rows{memory, keys + 16} {}
};

// The queries from `start`, and the keys that any of them sees.
struct Block {
  const Int start, queries, low, keys;
  const int32_t* first;

  Block(Int start, Int tokens, const int32_t* first)
      : start(start), queries(std::min(kQueries, tokens - start)),
        low(first[start] / kLanes * kLanes), keys(round_up(start + queries - low, kLanes)),
        first(first) {}

  // Turns a query's dot products into scores, which are -inf for the keys that it does not see.
  void mask(Int query, float* products, float scale) const {
    const int32_t from = first[start + query] - low, to = start + query - low, count = keys;
    for (int32_t n = 0; n < count; n++)
      products[n] = ((n >= from) & (n <= to)) ? scale * products[n] : -INFINITY;
  }
};

// `log_totals` is [batch, heads, tokens]: the logarithm of each softmax's denominator.
KERNEL attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& first,
                 const Tensor& out, const Tensor& log_totals, float scale) {
  const Int heads = q.size[1], tokens = q.size[2], tasks = q.size[0] * heads;
  share(tasks, [&](auto next) {
    Head Q(q), K(q), V(q), O(q);
    ByKey Kt(Q.width, Q.tokens), P(kQueries, Q.tokens);
    for (Int task; (task = next()) < tasks;) {
      const Int b = task / heads, h = task % heads;
      Q.load(q, b, h), K.load(k, b, h), V.load(v, b, h);
      copy(K.rows.transposed(), Kt.rows, Q.width, tokens);
      for (Int start = 0; start < tokens; start += kQueries) {
        const Block at(start, tokens, (int32_t*)first.floats({0, 0, b}));
        multiply(Q.rows.from(start, 0), Kt.rows.from(0, at.low), P.rows, at.queries, at.keys,
                 q.width(), false);
        for (Int i = 0; i < at.queries; i++) {
          float* p = &P.rows(i, 0);
          at.mask(i, p, scale);
          const float top = largest(p, at.keys);
          for (Int n = 0; n < at.keys; n++) p[n] = exp_of(p[n] - top);
          Vector sums = {};
          for (Int n = 0; n < at.keys; n += kLanes) sums += *(Vector*)(p + n);
          const float total = sum_of_lanes(sums), inverse = 1 / total;
          for (Int n = 0; n < at.keys; n++) p[n] *= inverse;
          log_totals.floats({0, b, h})[start + i] = top + std::log(total);
        }
        multiply(P.rows, V.rows.from(at.low, 0), O.rows.from(start, 0), at.queries, Q.width,
                 at.keys, false);
      }
      O.store(out, b, h);
    }
  });
}

KERNEL attention_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& first,
                          const Tensor& log_totals, const Tensor& d_out, const Tensor& d_q,
                          const Tensor& d_k, const Tensor& d_v, float scale) {
  const Int heads = q.size[1], tokens = q.size[2], tasks = q.size[0] * heads;
  share(tasks, [&](auto next) {
    Head Q(q), K(q), V(q), dO(q), dQ(q), dK(q), dV(q);
    ByKey Kt(Q.width, Q.tokens), Vt(Q.width, Q.tokens);
    ByKey P(kQueries, Q.tokens), dS(kQueries, Q.tokens);
    for (Int task; (task = next()) < tasks;) {
      const Int b = task / heads, h = task % heads;
      Q.load(q, b, h), K.load(k, b, h), V.load(v, b, h), dO.load(d_out, b, h);
      copy(K.rows.transposed(), Kt.rows, Q.width, tokens);
      copy(V.rows.transposed(), Vt.rows, Q.width, tokens);
      dK.clear(), dV.clear();
      for (Int start = 0; start < tokens; start += kQueries) {
        const Block at(start, tokens, (int32_t*)first.floats({0, 0, b}));
        const Matrix queries = Q.rows.from(start, 0), grads = dO.rows.from(start, 0);
        multiply(queries, Kt.rows.from(0, at.low), P.rows, at.queries, at.keys, q.width(), false);
        multiply(grads, Vt.rows.from(0, at.low), dS.rows, at.queries, at.keys, q.width(), false);
        for (Int i = 0; i < at.queries; i++) {
          float *p = &P.rows(i, 0), *d = &dS.rows(i, 0);
          const float log_total = log_totals.floats({0, b, h})[start + i];
          at.mask(i, p, scale);
          for (Int n = 0; n < at.keys; n++) p[n] = exp_of(p[n] - log_total);
          const float mean = dot(p, d, at.keys);
          for (Int n = 0; n < at.keys; n++) d[n] = scale * p[n] * (d[n] - mean);
        }
        multiply(dS.rows, K.rows.from(at.low, 0), dQ.rows.from(start, 0), at.queries, Q.width,
                 at.keys, false);
        multiply(dS.rows.transposed(), queries, dK.rows.from(at.low, 0), at.keys, Q.width,
                 at.queries, true);
        multiply(P.rows.transposed(), grads, dV.rows.from(at.low, 0), at.keys, Q.width, at.queries,
                 true);
      }
      dQ.store(d_q, b, h), dK.store(d_k, b, h), dV.store(d_v, b, h);
    }
  });
}
