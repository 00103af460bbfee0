"""Cases with known answers, most of which have broken other libraries."""

import pytest
import torch
import torch.nn.functional as F
from conv_oracle import check_convolution, check_function, laid_out

import pullback
from pullback import functional

SPREAD = [[1, 0, 2, 0, 3], [0] * 5, [4, 0, 5, 0, 6], [0] * 5, [7, 0, 8, 0, 9]]
CASES = {
    "overlap": (
        pullback.conv_backward_data,
        [1, 10],
        [1, 2, 3, 4],
        {"input_size": (7,), "stride": 3},
        [1, 2, 3, 14, 20, 30, 40],
    ),
    "unreached": (pullback.conv_backward_data, [[2]], [[3]], {"input_size": (2, 2), "stride": 2}, [[6, 0], [0, 0]]),
    "uneven": (
        pullback.conv_backward_data,
        [1, 10],
        [1, 2, 3],
        {"input_size": (4,), "stride": 2, "padding": ((0, 1),)},
        [1, 2, 13, 20],
    ),
    "dilated": (
        functional.conv_transpose2d,
        [[0, 0, 0], [0, 1, 0], [0, 0, 0]],
        [[1, 2, 3], [4, 5, 6], [7, 8, 9]],
        {"stride": 2, "dilation": 2, "padding": 2},
        SPREAD,
    ),
    "output padding": (
        functional.conv_transpose1d,
        [1, 10],
        [1, 2, 3],
        {"stride": 2, "padding": 1, "output_padding": 1},
        [2, 13, 20, 30],
    ),
}


@pytest.mark.parametrize("filters", [1, 2], ids=["depthwise", "dense"])
@pytest.mark.parametrize("name", CASES)
def test_known_answer(device, name, filters):
    function, data, weight, options, expected = CASES[name]
    data, weight = (torch.tensor(x, dtype=torch.float32, device=device)[None, None] for x in (data, weight))
    data, weight = torch.cat([data] * filters, 1), torch.cat([weight / filters] * filters)
    assert function(data, weight, **options)[0, 0].tolist() == expected


def test_transposed_depthwise(device):
    x, w = (torch.tensor(values, device=device) for values in ([[[1.0, 10], [2, 20]]], [[[1.0, 2]], [[3, 4]]]))
    assert functional.conv_transpose1d(x, w, stride=2, groups=2).tolist() == [[[1, 2, 10, 20], [6, 8, 60, 80]]]


def test_transposed_3d_repeats(device):
    x, w = torch.randn(1, 5, 3, 2, 3, device=device), torch.randn(5, 2, 3, 3, 3, device=device)
    assert torch.equal(*(functional.conv_transpose3d(x, w, stride=2) for _ in range(2)))


@pytest.mark.parametrize("groups", [1, 4])
def test_expanded_filter_and_data(device, groups):
    def with_expanded(function):
        return lambda x, w: function(x.expand(2, 4, 5, 5), w.expand(4, 4 // groups, 3, 3), None, 2, groups=groups)

    tensors = [torch.randn(shape, device=device) for shape in ((1, 4, 1, 5), (1, 1, 3, 3))]
    check_function(with_expanded(functional.conv_transpose2d), with_expanded(F.conv_transpose2d), tensors)


@pytest.mark.parametrize("groups", [1, 3])
def test_padding_larger_than_the_filter(device, groups):
    check_convolution(device, (1, 3, 2, 3), 3, (2, 1), stride=(2, 3), padding=(5, 4), groups=groups)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("last", [False, True])
def test_unreached_elements_get_the_bias(device, groups, last):
    tensors = [laid_out(torch.randn(shape, device=device), last) for shape in ((1, 2, 2, 3), (2, 2 // groups, 2, 1))]
    options = {"stride": (4, 2), "dilation": (2, 4), "output_padding": (3, 3), "groups": groups}
    tensors.append(torch.randn(2, device=device))

    def torchs(x, w, bias):  # torch's gradient fails where the output's padding passes the stride
        return F.pad(F.conv_transpose2d(x, w, **options | {"output_padding": 0}), (0, 3, 0, 3)) + bias[:, None, None]

    check_function(lambda *x: functional.conv_transpose2d(*x, **options), torchs, tensors)


def test_fold_in_one_dimension(device):
    columns = torch.tensor([[[1.0, 2, 3], [10, 20, 30]]], device=device)
    assert functional.fold(columns, (4,), (2,)).tolist() == [[[1, 12, 23, 30]]]


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.complex64])
def test_unfold_and_fold_of_any_dtype(device, dtype):
    columns = functional.unfold(torch.arange(3, device=device).to(dtype)[None, None], (2,))
    assert torch.equal(columns.cpu(), torch.tensor([[[0, 1], [1, 2]]]).to(dtype))
    assert torch.equal(functional.fold(columns, (3,), (2,)).cpu(), torch.tensor([[[0, 2, 2]]]).to(dtype))


@pytest.mark.parametrize("groups", [1, 2])
def test_empty_batch(device, groups):
    x, w = torch.zeros(0, 2, 5, 5, device=device), torch.ones(2, 2 // groups, 3, 3, device=device)
    for function, size in ((functional.conv2d, 3), (functional.conv_transpose2d, 7)):
        out = function(x.requires_grad_(), w.requires_grad_(), groups=groups)
        dx, dw = torch.autograd.grad(out.sum(), (x, w))
        assert (out.shape, dx.shape) == ((0, 2, size, size), x.shape)
        assert not dw.any()
    assert functional.fold(functional.unfold(x, 2), 5, 2).shape == x.shape
