"""The offline tuner: `python -m pullback.bench.tune [SHAPE ...]`."""
