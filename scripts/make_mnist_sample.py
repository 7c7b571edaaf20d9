"""Write the bundled MNIST sample: every 12th training image and every 5th test image.

Usage: python scripts/make_mnist_sample.py [DATA_DIR]

MNIST is read from DATA_DIR if it is given, and downloaded otherwise.
"""

import gzip
import sys
from pathlib import Path

from momentpool.lab.data import idx
from momentpool.lab.data.builtin import MNIST_SAMPLE_NAME
from momentpool.lab.data.loading import load_dataset

OUTPUT_DIRECTORY = Path(__file__).resolve().parents[1] / "src/momentpool/lab/data" / MNIST_SAMPLE_NAME
TRAIN_STRIDE = 12
TEST_STRIDE = 5


def main() -> None:
    data_dir = Path(sys.argv[1]) if len(sys.argv) > 1 else None
    mnist = load_dataset("mnist", data_dir)
    arrays = (
        mnist.train.images[::TRAIN_STRIDE, ..., 0],
        mnist.train.labels[::TRAIN_STRIDE],
        mnist.test.images[::TEST_STRIDE, ..., 0],
        mnist.test.labels[::TEST_STRIDE],
    )
    for file_name, array in zip(idx.FILE_NAMES, arrays, strict=True):
        content = gzip.compress(idx.encode_idx(array), mtime=0)  # A fixed mtime makes the output reproducible.
        (OUTPUT_DIRECTORY / f"{file_name}.gz").write_bytes(content)


if __name__ == "__main__":
    main()
