"""Swap a ConvNeXt's depthwise layers for pullback's, check that its gradients stay the same, and time a training step.

python examples/speed_up_convnext.py                                     # ConvNeXt-T with random weights
python examples/speed_up_convnext.py --model facebook/convnext-tiny-224  # pretrained, from the Hugging Face Hub
"""

import argparse
import copy
import statistics
import time

import torch
from transformers import AutoModelForImageClassification, ConvNextConfig

import pullback


def gradients(model, images, labels):
    with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
        loss = model(pixel_values=images, labels=labels).loss
    return torch.autograd.grad(loss, list(model.parameters()))


def milliseconds(model, images, labels, steps):
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        gradients(model, images, labels)[0].sum().item()  # waits for the device
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main(arguments=None):
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a name on the Hub, or a folder")
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--batch-size", type=int, default=256 if on_gpu else 2, help="a small one waits on the host")
    parser.add_argument("--size", type=int, default=224, help="of the images")
    parser.add_argument("--steps", type=int, default=9 if on_gpu else 1)
    parser.add_argument("--device", default="cuda" if on_gpu else "cpu")
    options = parser.parse_args(arguments)
    if options.batch_size < 1 or options.steps < 1 or options.size < 32:
        parser.error("--batch-size and --steps must be at least 1, and --size at least 32")

    torch.manual_seed(0)
    if options.model is None:
        plain = AutoModelForImageClassification.from_config(ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5))
    else:
        try:
            plain = AutoModelForImageClassification.from_pretrained(options.model)
        except OSError as error:
            parser.exit(1, f"Could not load {options.model}. Without --model, no network is needed.\n{error}\n")
    layout = torch.channels_last if options.channels_last else torch.contiguous_format
    plain.to(options.device, memory_format=layout).eval()  # no layer is dropped at random, so gradients compare
    images = torch.randn(options.batch_size, 3, options.size, options.size).to(options.device, memory_format=layout)
    labels = torch.randint(plain.config.num_labels, (options.batch_size,), device=options.device)

    swapped = copy.deepcopy(plain)
    report = pullback.nn.swap_convolutions(swapped)
    for name, kind in report.items():
        print(f"swapped {name} ({kind})")

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        pairs = zip(gradients(swapped, images, labels), gradients(plain, images, labels), strict=True)
        error = torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs]).max().item()
        print(f"No parameter's gradient differs by more than {error:.1e} of its norm.")
        before, after = (milliseconds(model, images, labels, options.steps) for model in (plain, swapped))
    print(f"Forward and backward took {before:.1f} ms before the swap, and {after:.1f} ms after.")
    if not images.is_cuda:
        print("The kernels need a GPU. On the CPU, both models ran on PyTorch's operators.")
    return report, error


if __name__ == "__main__":
    main()
