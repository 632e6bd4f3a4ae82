"""Readers of the public data sets. docs/benchmark-data.md says where to get each file.

`folder` is the data folder, or the folder that holds it under the name `data`.
"""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_svmlight_file


def find(folder, relative):
    """The path of a file such as `libsvm/a9a.gz`."""
    for path in (Path(folder, relative), Path(folder, "data", relative)):
        if path.is_file():
            return path
    raise FileNotFoundError(
        f"{Path(folder, relative)} is missing. docs/benchmark-data.md says where to get it."
    )


def libsvm(folder, name):
    """Dense features, and labels."""
    x, y = load_svmlight_file(str(find(folder, f"libsvm/{name}.gz")))
    return x.toarray(), y


def table(folder, name, standardise=True):
    """The columns that vary, and the target."""
    frame = pd.read_csv(find(folder, f"tables/{name}.tsv.gz"), sep="\t")
    y = frame.pop("target").to_numpy()
    x = frame.loc[:, frame.std() > 0].to_numpy(float)
    return ((x - x.mean(0)) / x.std(0) if standardise else x), y


def fashion_mnist(folder, split="train"):
    """Rows of 784 pixels from 0 to 1, and labels. `split` is "train" or "t10k"."""

    def read(kind, header):
        raw = gzip.decompress(find(folder, f"fashion_mnist/{split}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(raw, np.uint8, offset=header)

    images = read("images-idx3", 16).reshape(-1, 784) / np.float32(255)
    return images, read("labels-idx1", 8).astype(np.int32)
