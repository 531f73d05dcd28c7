// What every kernel uses. A kernel loads rows as float32, works on them in plain loops that the
// compiler vectorizes, and stores them. No sum depends on how threads share the work.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

using Int = int64_t;
#define KERNEL extern "C" __attribute__((visibility("default"))) void

template <typename To, typename From> inline To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline Int round_up(Int n, Int unit) { return (n + unit - 1) / unit * unit; }

#if defined(__AVX512F__)
constexpr Int kLanes = 16;
#elif defined(__AVX__)
constexpr Int kLanes = 8;
#else
constexpr Int kLanes = 4;
#endif
using Vector = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
using Four = float __attribute__((vector_size(16), aligned(4), may_alias));

// A plain loop would become a call of memmove, which is slow to start.
inline void copy(const float* from, float* to, Int count) {
  Int n = 0;
  for (; n + kLanes <= count; n += kLanes) {
    *(Vector*)(to + n) = *(const Vector*)(from + n);
    asm volatile("");
  }
  for (; n < count; n++) to[n] = from[n];
}

struct Index {
  Int i, j, k;
};

// A float32 or bfloat16 tensor of four axes, as `library.py` describes it.
struct Tensor {
  void* data;
  Int bfloat16, size[4], stride[4];

  Int width() const { return size[3]; }
  Int rows() const { return size[0] * size[1] * size[2]; }
  Int offset(Index at) const { return at.i * stride[0] + at.j * stride[1] + at.k * stride[2]; }
  float* floats(Index at) const { return static_cast<float*>(data) + offset(at); }

  void load(Index at, float* __restrict to, Int start, Int count) const {
    const uint16_t* halves = static_cast<uint16_t*>(data) + offset(at) + start;
    const float* whole = floats(at) + start;
    if (bfloat16)
      for (Int n = 0; n < count; n++) to[n] = bits_as<float>(uint32_t{halves[n]} << 16);
    else
      copy(whole, to, count);
  }

  void store(Index at, const float* __restrict from, Int start, Int count) const {
    uint16_t* halves = static_cast<uint16_t*>(data) + offset(at) + start;
    float* whole = floats(at) + start;
    if (bfloat16)
      for (Int n = 0; n < count; n++) {
        const uint32_t bits = bits_as<uint32_t>(from[n]);  // rounded to nearest, ties to even
        halves[n] = (from[n] == from[n] ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fc00000) >> 16;
      }
    else
      copy(from, whole, count);
  }

  void load(Index at, float* to) const { load(at, to, 0, width()); }
  void store(Index at, const float* from) const { store(at, from, 0, width()); }
};

// Scratch memory, zeroed, that starts on a cache line.
struct Floats {
  float* const data;
  explicit Floats(Int count)
      : data(static_cast<float*>(std::aligned_alloc(64, round_up(4 * count + 1, 64)))) {
    std::fill_n(data, count, 0.f);
  }
  Floats(const Floats&) = delete;
  ~Floats() { std::free(data); }
  operator float*() const { return data; }
};

extern "C" int torch_parallel_for(Int, Int, Int, void (*)(Int, Int, void*), void*);

// Calls work(next) on each of torch's threads. next() hands out 0, 1, 2 and so on, each once, so a
// thread that shares its core with another program takes fewer tasks.
template <typename Work> void share(Int tasks, Work work) {
  std::atomic<Int> taken{0};
  auto thread = [&] { work([&] { return taken++; }); };
  const auto start = [](Int, Int, void* run) { (*(decltype(thread)*)run)(); };
  torch_parallel_for(0, tasks, 1, start, &thread);
}

// Calls work(index, scratch) for each row of `like`, with room for `buffers` rows in `scratch`.
template <typename Work> void each_row(const Tensor& like, Int buffers, Work work) {
  const Int rows = like.rows(), chunk = 1 + 16384 / like.width();
  share(round_up(rows, chunk) / chunk, [&](auto next) {
    Floats scratch(buffers * like.width());
    for (Int row; (row = chunk * next()) < rows;) {
      const Int outer = row / like.size[2];
      Index at{outer / like.size[1], outer % like.size[1], row % like.size[2]};
      for (Int left = std::min(chunk, rows - row); left--;) {
        work(at, scratch.data);
        if (++at.k == like.size[2]) at.k = 0, at.j++;
        if (at.j == like.size[1]) at.j = 0, at.i++;
      }
    }
  });
}

// In a tree. A compiler's own reduction adds the lanes one after another.
inline float sum_of_lanes(Vector sums) {
  Four parts[kLanes / 4], total = {};
  std::memcpy(parts, &sums, sizeof parts);
  for (Four part : parts) total += part;
  return (total[0] + total[2]) + (total[1] + total[3]);
}

inline float dot(const float* a, const float* b, Int count) {
  Vector sums = {};
  Int n = 0;
  for (; n + kLanes <= count; n += kLanes) sums += *(Vector*)(a + n) * *(Vector*)(b + n);
  float total = sum_of_lanes(sums);
  for (; n < count; n++) total += a[n] * b[n];
  return total;
}

// It may miss a NaN, which the sums that follow keep.
inline float largest(const float* x, Int count) {
  auto ordered = [](int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); };
  int32_t top = INT32_MIN;  // compilers vectorize the maximum of integers only
  for (Int n = 0; n < count; n++) top = std::max(top, ordered(bits_as<int32_t>(x[n])));
  return bits_as<float>(ordered(top));
}

// exp(x) = 2^n exp(r), with the coefficients of PyTorch's exp_u20 in two thirds of its operations.
inline float exp_of(float x) {
  x = x < -88.f ? -88.f : x;  // at -88, the bits of 2^n are those of zero
  x = x > 80.f ? 80.f : x;
  // Adding this rounds to a whole number, and leaves 2^n's exponent in the lowest bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const float rounded = x * float(M_LOG2E) + kRounder, r = x - (rounded - kRounder) * float(M_LN2);
  float series = 0.00828929059f;
  for (float c : {0.0418978221f, 0.166676521f, 0.499991506f, 0.999999701f, 1.f})
    series = series * r + c;
  return series * bits_as<float>(bits_as<uint32_t>(rounded) << 23);
}
