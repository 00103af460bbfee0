"""`monkeypatch` cannot undo torch's TF32 settings, which are no real attributes."""

import contextlib


@contextlib.contextmanager
def fp32_precision(backend, precision):
    before, backend.fp32_precision = backend.fp32_precision, precision
    try:
        yield
    finally:
        backend.fp32_precision = before
