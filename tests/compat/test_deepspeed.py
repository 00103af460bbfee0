import pytest
import torch
from oracle import formula

from pullback.compat.deepspeed import DS4Sci_EvoformerAttention


@pytest.mark.slow
@pytest.mark.parametrize("given", [[], ["mask"], [None, "pair"], ["mask", None], ["mask", "pair"]], ids=str)
def test_evoformer(device, given):
    Q, K, V = (torch.randn(2, 3, 19, 2, 8, device=device, requires_grad=True) for _ in range(3))
    mask = -1e9 * (torch.rand(2, 3, 1, 1, 19, device=device) < 0.2)
    terms = {"mask": mask.requires_grad_(), "pair": torch.randn(2, 1, 2, 19, 19, device=device, requires_grad=True)}
    biases = [terms.get(name) for name in given]
    present = tuple(bias for bias in biases if bias is not None)

    out = DS4Sci_EvoformerAttention(Q, K, V, biases)
    expected = formula(*(x.transpose(2, 3) for x in (Q, K, V)), bias=present)[0].transpose(2, 3)
    assert out.is_contiguous()
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), (Q, K, V, *present)) for x in (out, expected)))


def test_evoformer_output_is_contiguous_for_any_query():
    Q = torch.randn(1, 5, 3, 2, 8).transpose(1, 2)  # as in attention around the ending node
    assert DS4Sci_EvoformerAttention(Q, Q, Q, []).is_contiguous()


def test_errors():
    Q = torch.zeros(1, 2, 5, 2, 8)
    with pytest.raises(ValueError, match="up to two tensors, but got 3"):
        DS4Sci_EvoformerAttention(Q, Q, Q, [None] * 3)
    with pytest.raises(ValueError, match=r"biases\[1\] must broadcast to the scores' shape \[1, 2, 2, 5, 5\]"):
        DS4Sci_EvoformerAttention(Q, Q, Q, [None, torch.zeros(1, 1, 5, 5, 2)])
    with pytest.raises(ValueError, match=r"K \[1, 2, 5, 2, 4\]"):
        DS4Sci_EvoformerAttention(Q, Q[..., :4], Q, [])
