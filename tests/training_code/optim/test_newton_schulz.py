"""The cheaper forms of the iteration against the plain one."""

import pytest
import torch

from training_code.optim import newton_schulz as forms

COEFFICIENTS = ((3.4445, -4.7750, 2.0315),) * 5


@pytest.mark.parametrize("form", [forms.gram_newton_schulz, forms.symmetric_newton_schulz])
@pytest.mark.parametrize("shape", [(2, 48, 48), (1, 100, 25), (3, 7, 20), (1, 1, 5), (2, 4, 4)])
def test_it_gives_the_plain_result_in_contiguous_memory(form, shape):
    torch.manual_seed(0)
    x = torch.randn(shape, dtype=torch.float64)
    x /= x.norm(dim=(1, 2), keepdim=True)
    result = form(x, COEFFICIENTS)
    torch.testing.assert_close(result, forms.newton_schulz(x, COEFFICIENTS))
    assert result.is_contiguous()  # as NCCL needs
