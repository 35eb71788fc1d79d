"""MNIST, IMDB and CIFAR-10: downloaded and checked, or read from a folder that the user names."""

import gzip
import io
import json
import lzma
import tarfile
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pooch

_MNIST = "https://ossci-datasets.s3.amazonaws.com/mnist/"
_IMDB = "https://ai.stanford.edu/~amaas/data/sentiment/"
_CIFAR = "https://www.cs.toronto.edu/~kriz/"
SOURCES = {
    "train-images-idx3-ubyte.gz": (_MNIST, "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873"),
    "train-labels-idx1-ubyte.gz": (_MNIST, "md5:d53e105ee54ea40749a09fcbcd1e9432"),
    "t10k-images-idx3-ubyte.gz": (_MNIST, "md5:9fb629c4189551a2d022fa330f9573f3"),
    "t10k-labels-idx1-ubyte.gz": (_MNIST, "md5:ec29112dd5afa0611ce80d1b7f02629c"),
    "aclImdb_v1.tar.gz": (_IMDB, "md5:7c2ac02c03563afcf9b574c7e56c153a"),
    "cifar-10-binary.tar.gz": (_CIFAR, "md5:c32a1d4ab5d03f1284b67883e8d87530"),
}
WORDS = 10_000


class Data(NamedTuple):
    x: Any
    y: np.ndarray
    test_x: Any
    test_y: np.ndarray


def mnist(folder: Path | None) -> Data:
    """Images as rows of 784 numbers from 0 to 1."""
    if folder and (folder / "mnist.npz").exists():
        with np.load(folder / "mnist.npz") as file:
            x, y, test_x, test_y = (file[k] for k in ("x_train", "y_train", "x_test", "y_test"))
    else:
        contents = (gzip.decompress(_find(n, folder).read_bytes()) for n in list(SOURCES)[:4])
        # The fourth byte counts the axes, whose lengths take four bytes each.
        x, y, test_x, test_y = (np.frombuffer(c, np.uint8, offset=4 + 4 * c[3]) for c in contents)
    x, test_x = (images.reshape(-1, 784) / np.float32(255) for images in (x, test_x))
    return Data(x, y.astype(np.int64), test_x, test_y.astype(np.int64))


def imdb(folder: Path | None) -> Data:
    """Reviews as sparse rows that say which of the commonest training words each one has."""
    from sklearn.feature_extraction.text import CountVectorizer

    reviews = sorted(
        (r["split"], r["text"].replace("<br />", " "), r["label"]) for r in _reviews(folder)
    )
    train, test = ([review[1:] for review in reviews if review[0] == s] for s in ("train", "test"))
    (texts, y), (test_texts, test_y) = zip(*train, strict=True), zip(*test, strict=True)
    bag = CountVectorizer(max_features=WORDS, binary=True, dtype=np.float32)
    return Data(bag.fit_transform(texts), np.array(y), bag.transform(test_texts), np.array(test_y))


def imdb_characters(folder: Path | None) -> Data:
    """The text of each split as one run of ASCII codes. It has no labels."""
    texts = {"train": [], "test": []}
    for review in _reviews(folder):
        texts[review["split"]].append(review["text"].replace("<br />", " "))
    train, test = (
        np.frombuffer(bytearray("\n".join(sorted(own)), "ascii", "replace"), np.uint8)
        for own in texts.values()
    )
    return Data(train, np.empty(0), test, np.empty(0))


def cifar10(folder: Path | None) -> Data:
    """Images as rows of bytes: 32 lines of 32 pixels of 3 colours."""
    if folder and (folder / "cifar10_jpeg.npz").exists():
        with np.load(folder / "cifar10_jpeg.npz") as file:
            return Data(*_decoded(file, "train"), *_decoded(file, "test"))
    with tarfile.open(_find("cifar-10-binary.tar.gz", folder)) as archive:
        files = {m.name: archive.extractfile(m).read() for m in archive if m.name.endswith(".bin")}
    parts = []
    for kind in ("data_batch", "test_batch"):
        content = b"".join(files[name] for name in sorted(files) if kind in name)
        records = np.frombuffer(content, np.uint8).reshape(-1, 1 + 3072)
        pixels = records[:, 1:].reshape(-1, 3, 1024).transpose(0, 2, 1).reshape(-1, 3072)
        parts += [pixels, records[:, 0].astype(np.int64)]
    return Data(*parts)


def _decoded(file: Any, split: str) -> tuple[np.ndarray, np.ndarray]:
    from PIL import Image

    jpegs, spans = file[f"jpeg_{split}"], pairwise(file[f"offsets_{split}"])
    images = [np.ravel(Image.open(io.BytesIO(jpegs[a:b])).convert("RGB")) for a, b in spans]
    return np.array(images), file[f"y_{split}"].astype(np.int64)


def _reviews(folder: Path | None):
    if folder and (folder / "imdb.jsonl.xz").exists():
        with lzma.open(folder / "imdb.jsonl.xz", "rt", encoding="utf-8") as file:
            yield from map(json.loads, file)
        return
    with tarfile.open(_find("aclImdb_v1.tar.gz", folder)) as archive:
        for member in archive:
            match member.name.split("/"):
                case [_, split, "pos" | "neg" as tone, _] if member.isfile():
                    text = archive.extractfile(member).read().decode()
                    yield {"split": split, "label": int(tone == "pos"), "text": text}


def _find(name: str, folder: Path | None) -> Path:
    home, checksum = SOURCES[name]
    if folder is not None:
        if not (folder / name).exists():
            raise FileNotFoundError(f"{folder} has no {name}. Get it from {home}{name}")
        return folder / name
    try:
        return Path(pooch.retrieve(home + name, checksum, name, pooch.os_cache("thalweg-data")))
    except (OSError, ValueError) as error:
        raise OSError(
            f"{error}\nGet {home}{name} in another way, and name its folder with --data."
        ) from None
