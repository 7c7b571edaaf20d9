"""`load_dataset`, which reads a built-in dataset by name or a custom dataset by path."""

import os
from pathlib import Path

import platformdirs

from ..errors import LabError
from ..filesystem import expand_user_path, path_exists
from .builtin import BUILTIN_DATASETS, MNIST_SAMPLE_NAME, DatasetSpec, get_dataset_spec
from .dataset import Dataset, Split
from .images.resizing import STRETCH, Resizing

# These datasets have the same file names and shapes, so only their content distinguishes them.
_DATASETS_BY_FIRST_TEST_LABELS = {
    (7, 2, 1, 0, 4, 1, 4, 9, 5, 9): "mnist",
    (9, 2, 1, 1, 6, 1, 4, 6, 5, 7): "fashion-mnist",
}


def load_dataset(
    name_or_path: str,
    data_dir: str | Path | None = None,
    *,
    image_size: int | None = None,
    group: str | None = None,
    resizing: Resizing = STRETCH,
) -> Dataset:
    """Load a dataset into memory, with the same splits that `compare` uses.

    Nothing is written outside the download cache. docs/cli.md describes the supported layouts.

    Args:
        name_or_path: `"mnist-sample"`, `"mnist"`, `"fashion-mnist"`, `"cifar10"` or `"cifar100"`, or the path of a
            custom dataset: a directory, a .zip archive, a table or an .npz file.
        data_dir: Built-in datasets only. Directory that contains the files. By default, they are downloaded to
            `$MOMENTPOOL_DATA` or the user's cache directory.
        image_size: Custom datasets only. Height and width to resize to, from 8 to 512. Defaults to the median length
            of the longer side, clamped to between 16 and 64.
        group: Custom datasets only. Column whose values must each stay in one split, such as a patient ID, or
            `"none"` to disable grouping. By default, groups are detected by name.
        resizing: Custom datasets only. Interpolation and cropping. The default stretches the entire image. For a
            pretrained model, pass `model.preparation.resizing`.

    Returns:
        A `Dataset` whose `train` and `test` splits have uint8 `images` of shape (N, H, W, C) and integer `labels` of
        shape (N,).

    Raises:
        LabError: If the data is missing, unreadable or over a limit, or if an argument does not apply to it.

    Example:
        >>> dataset = load_dataset("mnist-sample")
        >>> dataset.train.images.shape, len(dataset.test)
        ((5000, 28, 28, 1), 2000)
    """
    path = expand_user_path(name_or_path) if name_or_path else None
    if name_or_path in BUILTIN_DATASETS or path is None or not path_exists(path):
        spec = get_dataset_spec(name_or_path)
        is_given_by_option = {
            "--image-size": image_size is not None,
            "--resize": resizing != STRETCH,
            "--group": group is not None,
        }
        for option, is_given in is_given_by_option.items():
            if is_given:
                raise LabError(
                    f"{option} applies only to custom datasets, but got the built-in dataset {name_or_path}."
                )
        return _load_builtin_dataset(name_or_path, spec, Path(data_dir) if data_dir else None)
    if data_dir:
        raise LabError(f"--data-dir applies only to built-in datasets, but got the custom dataset {path}.")

    from .custom import load_custom_dataset

    return load_custom_dataset(path, image_size, group, resizing)


def _load_builtin_dataset(name: str, spec: DatasetSpec, data_dir: Path | None) -> Dataset:
    if name == MNIST_SAMPLE_NAME:
        if data_dir:
            raise LabError(f"{name} is bundled and does not use --data-dir. Name the dataset to read, such as mnist.")
        data_dir = Path(__file__).parent
    root = data_dir or _get_cache_directory() / name
    splits = _find_splits(name, spec, root)
    if splits is None and data_dir is None:
        from .download import download_dataset

        download_dataset(spec, root)
        splits = _find_splits(name, spec, root)
    if splits is None:
        raise LabError(
            f"Found no complete {name} in {root} or its subdirectories {', '.join((name, *spec.subdirectories))}.\n"
            f"Put {', '.join(spec.checksums)} there, compressed or extracted, or omit --data-dir to download."
        )
    train, test = splits
    return Dataset(
        name=name,
        attribution=spec.attribution,
        class_count=spec.class_count,
        train=train,
        test=test,
        class_names=spec.class_names,
    )


def _get_cache_directory() -> Path:
    return Path(os.environ.get("MOMENTPOOL_DATA") or platformdirs.user_cache_path("momentpool") / "data")


def _find_splits(name: str, spec: DatasetSpec, root: Path) -> tuple[Split, Split] | None:
    """Read the training and test splits from the first known location under `root` that has every file."""
    for subdirectory in (name, *spec.subdirectories, ""):
        directory = root / subdirectory
        splits = spec.read_splits(directory, spec.class_count)
        if splits is None:
            continue
        _, test = splits
        actual_name = _DATASETS_BY_FIRST_TEST_LABELS.get(tuple(test.labels[:10].tolist()), name)
        if actual_name != name:
            raise LabError(f"Expected {name} in {directory}, but found {actual_name}.")
        return splits
    return None
