import pytest
import torch
import triangle_attention

DEVICE = pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"


def test_triangle_attention_tracks_plain_pytorch(device):
    history = triangle_attention.main(["--residues", "5", "--steps", "4", "--device", device.type])
    ours, plain = zip(*history, strict=True)
    assert ours == pytest.approx(plain, rel=1e-4)
    assert ours[-1] < ours[0]


@pytest.mark.parametrize("where", [DEVICE])
@pytest.mark.parametrize("pretrained", [False, pytest.param(True, marks=pytest.mark.network)])
def test_t5_matches_eager_and_learns(where, pretrained):
    transformers = pytest.importorskip("transformers")
    import finetune_t5

    if pretrained:
        try:
            transformers.AutoConfig.from_pretrained("google-t5/t5-small")
        except OSError:
            pytest.skip("google-t5/t5-small cannot be downloaded")
    arguments = ["--steps", "8", "--batch-size", "8", "--device", where] + ["--from-config"] * (not pretrained)
    (loss_error, gradient_error), losses = finetune_t5.main(arguments)
    assert loss_error < 1e-5
    assert gradient_error < 1e-3
    assert losses[-1] < 0.8 * losses[0]
