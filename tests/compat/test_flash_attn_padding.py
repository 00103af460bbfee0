import pytest
import torch
from oracle import check_attention, formula, make_qkv

from pullback.compat.flash_attn import bert_padding, flash_attn_varlen_func

X, MASK = torch.arange(16.0).view(2, 4, 2), torch.tensor([[0, 1, 1, 0], [1, 0, 0, 0]])


def test_unpad_attend_and_pad(device):
    mask = torch.rand(3, 20, device=device) < torch.tensor([[0.7], [0.0], [0.4]], device=device)

    def ours(*qkv, **_):
        q, k, v = (x.transpose(1, 2) for x in qkv)
        q, indices, bounds, longest, _ = bert_padding.unpad_input(q, mask)
        k, v = (bert_padding.index_first_axis(x.flatten(0, 1), indices) for x in (k, v))
        out = flash_attn_varlen_func(q, k, v, bounds, bounds, longest, longest)
        return bert_padding.pad_input(out, indices, 3, 20).transpose(1, 2)

    def plain(*qkv, **_):
        return formula(*qkv, mask=mask[:, None, :, None] & mask[:, None, None])

    check_attention(*make_qkv(device, (3, 2), 20), attention=ours, formula=plain)


def test_unused_tokens_are_kept_but_not_counted():
    tokens, indices, bounds, longest, used = bert_padding.unpad_input(X, MASK, torch.tensor([[0, 0, 0, 1], [0] * 4]))
    assert [indices.tolist(), bounds.tolist(), longest, used.tolist()] == [[1, 2, 3, 4], [0, 3, 4], 3, [2, 1]]
    assert (indices.dtype, bounds.dtype, type(longest), used.dtype) == (torch.int64, torch.int32, int, torch.int32)
    assert torch.equal(tokens, X.flatten(0, 1)[1:5])


def test_concatenated_sequences():
    lengths = torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]])
    tokens, indices, bounds, longest = bert_padding.unpad_input_for_concatenated_sequences(X, lengths)
    assert [indices.tolist(), bounds.tolist(), longest] == [[0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7], 4]
    assert torch.equal(tokens, X.flatten(0, 1)[indices])


def test_residual_adds_both_gradients():
    x, indices = torch.ones(3, 2, requires_grad=True), torch.tensor([2, 0], dtype=torch.int32)
    rows, residual = bert_padding.index_first_axis_residual(x, indices)
    (bert_padding.index_put_first_axis(rows, indices, 3) + residual).sum().backward()
    assert x.grad[:, 0].tolist() == [2, 1, 2]


ERRORS = {
    r"attention_mask must be \[B, L\]": lambda: bert_padding.unpad_input(X, MASK[:, :3]),
    r"unused_mask must be \[B, L\]": lambda: bert_padding.unpad_input(X, MASK, MASK[0]),
    "attention_mask_in_length must hold": lambda: bert_padding.unpad_input_for_concatenated_sequences(X, 3 * MASK),
    r"indices must be \[2\]": lambda: bert_padding.pad_input(X, MASK[0], 2, 4),
    "indices must be int32": lambda: bert_padding.index_first_axis(X, MASK[0].bool()),
}


@pytest.mark.parametrize("message", ERRORS)
def test_error_names_the_argument(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message]()
