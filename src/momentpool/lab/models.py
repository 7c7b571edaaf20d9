"""Loads the model of a finished run, with its preprocessing and class names."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from .config.pooling import get_pool_name, parse_pooling_config
from .config.recipes import Recipe
from .data.images.intensity import IntensityRange
from .data.images.preprocess import LegacyPreprocessing, Preprocessing
from .data.images.resizing import Resizing
from .errors import LabError
from .filesystem import is_regular_file, path_exists
from .nets.architectures import build_model
from .nets.custom import get_user_model
from .nets.layout import get_evaluation_batch_size
from .nets.normalizer import Normalizer
from .serialization.archives import Archive, read_archive
from .serialization.read_errors import translate_read_errors
from .serialization.results import MODELS_DIRECTORY, RESULTS_FILE, Job, is_trial, list_jobs, read_results


@dataclass(frozen=True)
class TrainedModel:
    """A trained classifier, as returned by `load_model` and `Comparison.model`.

    Attributes:
        job: The run's pooling (`job.pool`) and seed (`job.seed`).
        recipe: The architecture and training settings.
        net: The module that maps the output of `normaliser` to logits of shape (N, classes). It is in evaluation
            mode, on the CPU.
        normaliser: The module that maps uint8 images of shape (N, H, W, C) to float32 of shape (N, C, H, W).
        image_shape: (H, W, C).
        class_names: The class name of each logit.
        preparation: The preprocessing from an image file to an image of `image_shape`.

    Example:
        >>> model = load_model("runs/pets")  # doctest: +SKIP
        >>> images = np.zeros((8, *model.image_shape), dtype=np.uint8)  # doctest: +SKIP
        >>> [model.class_names[index] for index in model.probabilities(images).argmax(axis=1)]  # doctest: +SKIP
    """

    job: Job
    recipe: Recipe
    net: nn.Module
    normaliser: Normalizer
    image_shape: tuple[int, int, int]
    class_names: tuple[str, ...]
    preparation: Preprocessing

    @classmethod
    def from_training(
        cls,
        job: Job,
        recipe: Recipe,
        model: nn.Module,
        normalizer: Normalizer,
        image_shape: tuple[int, ...],
        class_names: tuple[str, ...],
        preprocessing: Preprocessing,
    ) -> Self:
        """Wrap a result of `build_model`. A user-defined model is unwrapped, and the normalizer sets its layout."""
        if recipe.model:
            model = get_user_model(model)
            normalizer = Normalizer(normalizer.mean, normalizer.scale, default_layout=True)
        height, width, channels = image_shape
        return cls(job, recipe, model.eval(), normalizer, (height, width, channels), class_names, preprocessing)

    def __setstate__(self, state: dict[str, object]) -> None:
        # Pickles from the time of model format version 1 have no `preparation`.
        vars(self).update({"preparation": LegacyPreprocessing(), **state})

    def whole(self) -> nn.Module:
        """Chain `normaliser`, `net` and a softmax.

        Returns:
            A module in evaluation mode, from uint8 images of shape (N, H, W, C) to probabilities of shape
            (N, classes). It shares its parameters with `net`.

        Example:
            >>> probabilities = model.whole()(torch.from_numpy(images))  # doctest: +SKIP
        """
        return nn.Sequential(self.normaliser, self.net, nn.Softmax(dim=1)).eval()

    def to_archive(self) -> Archive:
        """Return the archive that a model file stores."""
        header = {
            **self.job._asdict(),
            "recipe": asdict(self.recipe),
            "image_shape": self.image_shape,
            "class_names": self.class_names,
            "pixel_scales": self.preparation.scales,
            "resizing": self.preparation.resizing._asdict(),
        }
        return Archive.from_groups(header, net=self.net.state_dict(), normaliser=self.normaliser.state_dict())

    @torch.no_grad()
    def probabilities(self, images: np.ndarray) -> np.ndarray:
        """Compute class probabilities, in batches, on the device of `normaliser`.

        Args:
            images: A uint8 array of shape (N, *image_shape).

        Returns:
            A float32 array of shape (N, classes), in the order of `class_names`.

        Raises:
            LabError: If `images` has another dtype or shape.

        Example:
            >>> predicted_labels = model.probabilities(images).argmax(axis=1)  # doctest: +SKIP
        """
        if images.dtype != np.uint8 or images.shape[1:] != self.image_shape:
            height, width, channels = self.image_shape
            raise LabError(
                f"images must be uint8 of shape (N, {height}, {width}, {channels}), "
                f"but got {images.dtype} of shape {images.shape}."
            )
        device = self.normaliser.mean.device
        pipeline = self.whole()
        batch_size = get_evaluation_batch_size(device, self.image_shape)
        batches = torch.tensor(np.ascontiguousarray(images)).split(batch_size)
        return torch.cat([pipeline(batch.to(device)) for batch in batches]).cpu().numpy()


def load_model(run: str | Path, pool: str | None = None, seed: int | None = None, model: str = "") -> TrainedModel:
    """Load a model that `compare` or the CLI trained.

    Args:
        run: An output directory, or one of its model files.
        pool: The pooling, with its settings if several configs share it. The default prefers moment pooling.
        seed: The seed. The default is the lowest.
        model: The `--model` of the run, if it had one. Building it runs its code, so the name in the file is
            never imported.

    Returns:
        The model, in evaluation mode on the CPU.

    Raises:
        LabError: If no run matches, the file is corrupt, or `model` is missing or does not match the weights.

    Example:
        >>> model = load_model("runs/pets", pool="moment", seed=1)  # doctest: +SKIP
    """
    if pool:
        pool = parse_pooling_config(pool).name
    path = _select_model_file(Path(run), pool, seed)
    archive = read_archive(path, "model")
    header = archive.header
    with translate_read_errors(path, "model"):
        job = Job(header["pool"], header["seed"])
        pool_name = parse_pooling_config(job.pool).pool
        if pool not in (None, job.pool, pool_name) or seed not in (None, job.seed):
            raise LabError(f"{path} is the model of {job}. Pass its output directory to select another.")
        _check_model_option(path, stored=header["recipe"]["model"], requested=model)

        recipe = Recipe(**{**header["recipe"], "model": model})
        image_shape = tuple(header["image_shape"])
        class_names = tuple(header["class_names"])
        # Inference needs neither a download of pretrained weights nor the dropout hook.
        build_recipe = replace(recipe, pretrained=False, dropout=0) if model else recipe
        with torch.random.fork_rng(devices=[]):
            module = build_model(build_recipe, pool_name, image_shape, len(class_names), torch.Generator())
        normalizer = Normalizer(archive.tensors["normaliser.mean"], archive.tensors["normaliser.scale"])
        preprocessing = _parse_preprocessing(header)
        trained_model = TrainedModel.from_training(
            job, recipe, module, normalizer, image_shape, class_names, preprocessing
        )
        try:
            trained_model.net.load_state_dict(archive.get_group("net"))
        except RuntimeError as error:
            raise LabError(f"The weights in {path} do not fit {model or 'its architecture'}. {error}") from error
        return trained_model


def format_stored_errors(run: Path, job: Job) -> str:
    """Describe the stored error rate of the model of `job`, and those of the other runs in its output directory."""
    path = _select_model_file(run, job.pool, job.seed)
    header = read_archive(path, "model").header
    prefix = f"Using the model of {job}"
    with suppress(LabError, OSError):  # the model file may have been copied out of its output directory
        results = read_results(path.parent.parent)
        jobs = list_jobs(results["runs"])
        if results["settings"] == header["settings"] and job in jobs:
            errors = dict(zip(jobs, [record["test_error"] for record in results["runs"]], strict=True))
            error = errors.pop(job)
            return f"{prefix}, whose {results['data']['scored_on']} error was {error:.2f}%.{_format_other_runs(errors)}"
    if "test_error" in header:
        return f"{prefix}, whose {header['scored_on']} error was {header['test_error']:.2f}%."
    return f"{prefix}. Its error is in the {RESULTS_FILE} of its run."


def _format_other_runs(errors: dict[Job, float]) -> str:
    if not errors:
        return ""
    entries_by_pool = defaultdict(list)
    for job, error in errors.items():
        entries_by_pool[job.pool].append(f"seed {job.seed} {error:.2f}%")
    lines = "".join(f"\n  {pool}: {', '.join(entries)}" for pool, entries in entries_by_pool.items())
    return f" --pool and --seed select one of the others:{lines}"


def _check_model_option(path: Path, stored: str, requested: str) -> None:
    """Require `--model` exactly if the run had one, so that a file alone cannot cause an import."""
    if stored and not requested:
        raise LabError(
            f"{path} was trained with --model {stored!r}. Loading it runs that code, so if you trust it, "
            "name it again with --model."
        )
    if requested and not stored:
        raise LabError(f"{path} has a built-in architecture, but got --model {requested}. Omit --model.")


def _parse_preprocessing(header: dict[str, Any]) -> Preprocessing:
    if header["format_version"] == 1:
        return LegacyPreprocessing()
    ranges = {kind: IntensityRange(*bounds) for kind, bounds in dict(header["pixel_scales"]).items()}
    return Preprocessing(ranges, Resizing(**header.get("resizing", {})))


def _select_model_file(run: Path, pool: str | None, seed: int | None) -> Path:
    """Return `run` if it is a file, and otherwise the file of its preferred job that matches `pool` and `seed`."""
    if run.is_file():
        return run
    if not path_exists(run / RESULTS_FILE):
        raise LabError(
            f"{run} contains no finished run. Pass the --out directory of train or compare, or a model file."
        )
    results = read_results(run)
    if is_trial(results):
        raise LabError(f"{run} contains a trial, which stores scores and no models.")
    jobs = list_jobs(results["runs"])
    config_names = {job.pool for job in jobs if get_pool_name(job.pool) == pool}
    if len(config_names) == 1:  # "moment" selects the only moment config, whatever its settings
        (pool,) = config_names
    matching_jobs = [job for job in jobs if pool in (None, job.pool) and seed in (None, job.seed)]
    if not matching_jobs:
        raise LabError(f"{run} has no such run. It has: {'; '.join(map(str, jobs))}.")
    path = run / MODELS_DIRECTORY / min(matching_jobs, key=_get_preference_key).file_name
    if not is_regular_file(path):
        raise LabError(f"The model {path} is missing.")
    return path


def _get_preference_key(job: Job) -> tuple[bool, bool, int]:
    """Sort moment pooling first, then by seed. Selecting by test error would bias that error."""
    return job.pool != "moment", get_pool_name(job.pool) != "moment", job.seed
