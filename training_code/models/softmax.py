"""The loss's only pass over the logits, which turns them into their own gradient in place.

With c the capped logits of a row, it leaves the slopes exp(c - top)·dc/dlogit, where top is the
row's largest c. It returns top and total = Σ exp(c - top), each [rows, 1]. Dividing by the total
is left to the caller, who can do it on the far smaller operands of the products that follow.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from training_code.runtime import Runtime

_CACHED_ELEMENTS = 2**18

Softmax = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class SoftCap:
    """limit·tanh((logit + shift)/scale)."""

    limit: float
    scale: float
    shift: float = 0.0

    def __call__(self, logits: Tensor) -> Tensor:
        return self.limit * torch.tanh((logits + self.shift) / self.scale)

    def slope(self, capped: Tensor) -> Tensor:
        """The derivative, from the cap's own result."""
        return (self.limit - capped.square() / self.limit) / self.scale


def choose_softmax(runtime: Runtime, cap: SoftCap | None) -> Softmax:
    if runtime.on_gpu:
        return functools.partial(runtime.compile(softmax_slopes_), cap=cap)
    return functools.partial(_in_cpp if runtime.compiled else _in_slices, cap=cap)


def softmax_slopes_(logits: Tensor, cap: SoftCap | None) -> tuple[Tensor, Tensor]:
    """Compiled on a GPU. It works in place where it can, for a CPU without a compiler."""
    values = logits.float()
    top = values.amax(-1, keepdim=True)
    if cap:
        tanh = values.add_(cap.shift).div_(cap.scale).tanh_()
        values, top = cap.limit * tanh, cap(top)
    total = values.sub_(top).exp_().sum(-1, keepdim=True)
    if cap:
        values = torch.ops.aten.tanh_backward(values, tanh).mul_(cap.limit / cap.scale)
    logits.copy_(values)
    return top, total


def _in_slices(logits: Tensor, cap: SoftCap | None) -> tuple[Tensor, Tensor]:
    """A few rows at a time, so that uncompiled temporaries stay in the processor's cache."""
    rows = max(_CACHED_ELEMENTS // logits.size(1), 1)
    tops, totals = zip(*(softmax_slopes_(part, cap) for part in logits.split(rows)), strict=True)
    return torch.cat(tops), torch.cat(totals)


def _in_cpp(logits: Tensor, cap: SoftCap | None) -> tuple[Tensor, Tensor]:
    """Written out, because Inductor's own CPU code keeps two more copies of the logits."""
    assert logits.is_contiguous()
    top, total = torch.empty(2, len(logits), 1)
    _build(logits.dtype, cap)(logits, top, total, *logits.shape)
    return top, total


@functools.cache
def _build(dtype: torch.dtype, cap: SoftCap | None) -> Callable[..., None]:
    """Inductor's builder picks the instruction set, and keeps the result in the compile cache."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    logit = {torch.float32: "float", torch.bfloat16: "at::BFloat16"}[dtype]
    constants = cap or SoftCap(1.0, 1.0)
    source = f"""
#include <torch/csrc/inductor/cpp_prefix.h>
#include <ATen/cpu/vec/functional.h>  // the prefix leaves it out on a processor without vectors
using Logit = {logit};
constexpr bool kCapped = {int(cap is not None)};
constexpr float kLimit = {constants.limit}, kScale = {constants.scale}, kShift = {constants.shift};
{_KERNEL}"""
    arguments = [f"{logit}*", "float*", "float*", "int64_t", "int64_t"]
    kernel: Callable[..., None] = CppPythonBindingsCodeCache.load_pybinding(arguments, source)
    return kernel


_KERNEL = """
using Vec = at::vec::Vectorized<float>;

// Calls visit(offset, count) for each vector's worth of a row.
template <typename Visit> inline void sweep(int64_t length, Visit visit) {
  int64_t i = 0;
  for (; i + Vec::size() <= length; i += Vec::size()) visit(i, Vec::size());
  if (i < length) visit(i, length - i);
}

inline Vec load(const Logit* from, int64_t count) {
  return at::vec::convert<float>(at::vec::Vectorized<Logit>::loadu(from, count));
}

// tanh(u) = 2 sigmoid(2u) - 1, and a sigmoid costs a fraction of a tanh.
inline Vec sigmoid_of(Vec logit) {
  return Vec(1) / (Vec(1) + ((logit + Vec(kShift)) * Vec(-2 / kScale)).exp_u20());
}
inline Vec cap_of(Vec sigmoid) { return at::vec::fmsub(sigmoid, Vec(2 * kLimit), Vec(kLimit)); }

extern "C" void kernel(Logit* logits, float* tops, float* totals, int64_t rows, int64_t length) {
  #pragma omp parallel for
  for (int64_t r = 0; r < rows; r++) {
    Logit* row = logits + r * length;

    Vec top(-INFINITY);
    sweep(length, [&](int64_t i, int64_t count) {
      top = Vec::set(top, at::vec::maximum(top, load(row + i, count)), count);
    });
    top = Vec(at::vec::vec_reduce_all<float>(
        [](Vec& a, Vec& b) { return at::vec::maximum(a, b); }, top));
    if (kCapped) top = cap_of(sigmoid_of(top));

    Vec total(0);
    sweep(length, [&](int64_t i, int64_t count) {
      __builtin_prefetch(row + length + i, 0, 2);  // the next row arrives during the arithmetic
      Vec capped = load(row + i, count), slope(1);
      if (kCapped) {
        Vec sigmoid = sigmoid_of(capped);
        capped = cap_of(sigmoid);
        slope = sigmoid * (Vec(1) - sigmoid) * Vec(4 * kLimit / kScale);
      }
      Vec exponential = (capped - top).exp_u20();
      total = Vec::set(total, total + exponential, count);
      at::vec::convert<Logit>(exponential * slope).store(row + i, count);
    });
    top.store(tops + r, 1);
    totals[r] = at::vec::vec_reduce_all<float>([](Vec& a, Vec& b) { return a + b; }, total);
  }
}
"""
