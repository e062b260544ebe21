import gzip

import pytest
import torch


@pytest.fixture
def images(tmp_path, monkeypatch):
    """Eight random images, in Fashion-MNIST's files."""
    values = torch.randint(256, (8, 784), dtype=torch.uint8)
    files = {
        "images-idx3": bytes(16) + values.numpy().tobytes(),
        "labels-idx1": bytes(8) + bytes(range(8)),
    }
    for part in ("train", "t10k"):
        for name, content in files.items():
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    monkeypatch.setenv("FASHION_MNIST", str(tmp_path))
    return values
