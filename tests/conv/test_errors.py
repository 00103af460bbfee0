import pytest
import torch

from pullback import conv_backward_data
from pullback.functional import conv1d, conv2d, conv_transpose2d, fold, unfold

X, W, DY = torch.ones(1, 4, 8, 8), torch.ones(6, 4, 3, 3), torch.ones(1, 6, 3, 3)
CASES = {
    "input_size is 9 on spatial axis 1, but the sizes 7 to 8 fit grad_output's 3": lambda: conv_backward_data(
        DY, W, (7, 9), 2
    ),
    "no size fits": lambda: conv_backward_data(DY, W, (1, 1), padding=9),
    r"input_size must be 2 spatial sizes, alone or after \[1, 4\]": lambda: conv_backward_data(DY, W, (1, 3, 5, 5)),
    r"grad_output must be \[N, 6, 2 spatial": lambda: conv_backward_data(X, W, (5, 5)),
    "weight must have grad_output's dtype": lambda: conv_backward_data(DY, W.half(), (5, 5)),
    "weight must be on grad_output's device": lambda: conv_backward_data(DY, W.to("meta"), (5, 5)),
    "grad_output must be float16": lambda: conv_backward_data(DY.long(), W.long(), (5, 5)),
    "groups must be at least 1 and divide": lambda: conv_backward_data(DY, W, (5, 5), groups=4),
    "stride must be 1 to": lambda: conv2d(X, W, stride=0),
    "dilation must be an int": lambda: conv2d(X, W, dilation=1.5),
    "padding must be 0 to": lambda: conv2d(X, W, padding=-1),
    "entry for each of 2 spatial axes": lambda: conv2d(X, W, padding=(1, 1, 1, 1)),
    r"a number or \(left, right\)": lambda: conv2d(X, W, padding=(1, (1, 2, 3))),
    '"same" with stride 1': lambda: conv2d(X, W, stride=2, padding="same"),
    "input must be at least 9 long on spatial axis 0": lambda: conv2d(X, W, dilation=4),
    r"input must be \[N, 8, 2 spatial": lambda: conv2d(X, W, groups=2),
    "weight must have two channel axes and 1 spatial": lambda: conv1d(X, W),
    r"bias must be \[4\]": lambda: conv_transpose2d(DY, W, torch.ones(6)),
    "output_padding must be under 2": lambda: conv_transpose2d(DY, W, stride=2, output_padding=2),
    "at least 4 long on spatial axis 1 to leave": lambda: conv_transpose2d(DY, W, stride=2, padding=(0, 4)),
    "but got 9223372036854775806": lambda: fold(torch.ones(1, 4, 4), 3, 2, padding=2**63 - 2),
    r"input must be \[N, C \* 4, 4\]": lambda: fold(torch.ones(1, 4, 5), 3, 2),
    "sets the number of spatial axes": lambda: unfold(X, (2,)),
    "kernel_size must have an entry for each of 1 to 3 spatial axes": lambda: unfold(X, (2,) * 4),
    "input must be bool, uint8": lambda: unfold(X.to(torch.uint16), 2),
    "padding must be numbers here": lambda: conv_transpose2d(DY, W, padding="same"),
    "kernel_size must be 1 to": lambda: unfold(X, 0),
}


@pytest.mark.parametrize("message", CASES)
def test_error_names_the_argument(message):
    with pytest.raises((TypeError, ValueError), match=message):
        CASES[message]()
