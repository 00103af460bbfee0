"""Fine-tune T5 with `attn_implementation="pullback"`, on the task of writing dates in ISO form.

    python examples/finetune_t5.py                  # google-t5/t5-small, from the Hugging Face Hub
    python examples/finetune_t5.py --from-config    # no network: a small T5 with random weights

Before it trains, it shows that the loss and gradients on a padded batch match `eager` attention.
"""

import argparse
import datetime
import random

import torch
from tqdm import tqdm
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, ByT5Tokenizer, T5Config

import pullback

DATE_FORMS = ("%B %d, %Y", "%d %b %Y", "%A, the %d of %B in the year %Y", "%d.%m.%Y")


def load(options, attention):
    if not options.from_config:
        return AutoModelForSeq2SeqLM.from_pretrained(options.model, attn_implementation=attention)
    torch.manual_seed(0)
    config = T5Config(
        vocab_size=384, d_model=128, d_kv=32, d_ff=256, num_layers=2, num_heads=4, decoder_start_token_id=0
    )
    return AutoModelForSeq2SeqLM.from_config(config, attn_implementation=attention)


def draw_batch(tokenizer, size, device):
    dates = [datetime.date(1950, 1, 1) + datetime.timedelta(random.randrange(36500)) for _ in range(size)]
    sources = [f"write as ISO: {date.strftime(random.choice(DATE_FORMS))}" for date in dates]
    batch = tokenizer(sources, text_target=[date.isoformat() for date in dates], padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return batch.to(device)


def differences(model, eager, batch):
    """How far the loss, and the worst parameter's gradient, are from eager's, as fractions. Dropout is off."""
    losses = [twin.eval()(**batch).loss for twin in (model, eager)]
    ours, theirs = (
        torch.autograd.grad(loss, twin.parameters()) for loss, twin in zip(losses, (model, eager), strict=True)
    )
    worst = torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, theirs, strict=True)]).max()
    return (losses[0] / losses[1] - 1).abs().item(), worst.item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google-t5/t5-small", help="a name on the Hub, or a folder")
    parser.add_argument("--from-config", action="store_true", help="start from random weights, with no download")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if options.steps < 1 or options.batch_size < 1:
        parser.error("--steps and --batch-size must be at least 1")

    pullback.compat.transformers.register()
    random.seed(0)
    torch.manual_seed(0)
    try:
        tokenizer = ByT5Tokenizer() if options.from_config else AutoTokenizer.from_pretrained(options.model)
        model, eager = (load(options, attention).to(options.device) for attention in ("pullback", "eager"))
    except OSError as error:
        parser.exit(1, f"Could not load {options.model}. --from-config needs no network.\n{error}\n")

    errors = differences(model, eager, draw_batch(tokenizer, options.batch_size, options.device))
    print("Against eager, the loss differs by {:.1e} and the gradients by at most {:.1e}.".format(*errors))
    del eager

    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-3 if options.from_config else 3e-4)
    losses = []
    for _ in (progress := tqdm(range(options.steps), disable=None)):
        with torch.autocast("cuda", torch.bfloat16, enabled=model.device.type == "cuda"):
            loss = model(**draw_batch(tokenizer, options.batch_size, options.device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}")
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")

    batch = draw_batch(tokenizer, 3, options.device)
    answers = model.eval().generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=12)
    for question, answer in zip(batch["input_ids"], answers, strict=True):
        print(*(tokenizer.decode(ids, skip_special_tokens=True) for ids in (question, answer)), sep=" -> ")
    return errors, losses


if __name__ == "__main__":
    main()
