import pytest
import torch


@pytest.fixture(autouse=True)
def release_memory():
    """Other workers share the GPU."""
    yield
    torch.cuda.empty_cache()
