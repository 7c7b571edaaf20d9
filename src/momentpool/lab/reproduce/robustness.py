"""Evaluates trained models under pixel noise, shifts and other pooling modes, and stores the errors in probes.json."""

import copy
import json
from pathlib import Path
from typing import NotRequired, TypedDict

import torch
from torch import Tensor, nn

from ... import MomentPool2d, StochasticPool2d, convert
from ..._backends import POOLING_METHODS
from ..data.dataset import Split
from ..filesystem import path_exists, write_atomically
from ..models import TrainedModel, load_model
from ..nets.architectures import ReluThenPool
from ..nets.layout import move_to_device
from ..serialization.read_errors import check_format_version, translate_read_errors
from ..serialization.results import MODELS_DIRECTORY, Job, Results, list_jobs, serialize_results
from ..training.batches import DeviceSplit
from ..training.device import DeviceContext
from ..training.evaluation import add_noise, evaluate_model

FORMAT_VERSION = 1
PROBES_FILE = "probes.json"
NOISE_STDS = (8, 16, 32)  # on a 0-255 scale
SHIFT_PIXELS = (1, 2, 4)  # down and to the right
FILTER_JOB = Job("moment", seed=0)  # the run whose first-layer filters are stored, for the paper's figure 1


class Filters(TypedDict):
    """Convolution filters as flattened uint8 values."""

    shape: list[int]  # filters, height, width, channels
    values: list[int]


class Probe(TypedDict):
    """One entry of "runs" in probes.json."""

    pool: str
    seed: int
    errors: dict[str, float]  # in percent, by condition, such as "noise 8"
    filters: NotRequired[Filters]


def read_probes(experiment_directory: Path) -> dict[Job, Probe]:
    """Return the stored probes by job, or an empty dict if there is no probes.json."""
    path = experiment_directory / PROBES_FILE
    if not path_exists(path):
        return {}
    with translate_read_errors(path, "probes"):
        stored = json.loads(path.read_bytes())
        check_format_version(path, stored["format_version"], FORMAT_VERSION)
        return dict(zip(list_jobs(stored["runs"]), stored["runs"], strict=True))


def probe_new_runs(experiment_directory: Path, results: Results, test_split: Split, context: DeviceContext) -> None:
    """Add a probe for each run that has a saved model and no probe yet."""
    probes = read_probes(experiment_directory)
    for job in list_jobs(results["runs"]):
        model_path = experiment_directory / MODELS_DIRECTORY / job.file_name
        if job in probes or not path_exists(model_path):
            continue
        trained_model = load_model(model_path)
        probes[job] = Probe(pool=job.pool, seed=job.seed, errors=_measure_errors(trained_model, test_split, context))
        if job == FILTER_JOB:
            probes[job]["filters"] = _extract_first_layer_filters(trained_model.net)
        stored = {"format_version": FORMAT_VERSION, "runs": list(probes.values())}
        write_atomically(experiment_directory / PROBES_FILE, serialize_results(stored).encode())


def _measure_errors(trained_model: TrainedModel, test_split: Split, context: DeviceContext) -> dict[str, float]:
    images = torch.from_numpy(test_split.images).to(context.device)
    labels = torch.from_numpy(test_split.labels).to(context.device).long()
    model = move_to_device(trained_model.net, context.device)
    normalizer = trained_model.normaliser.to(context.device)

    def measure_error(model: nn.Module, images: Tensor) -> float:
        context.manual_seed(0)
        _, error = evaluate_model(model, DeviceSplit(images, labels, normalizer), context)
        return error

    errors = {"plain": measure_error(model, images)}
    for std in NOISE_STDS:
        errors[f"noise {std}"] = measure_error(model, add_noise(images, std))
    for pixels in SHIFT_PIXELS:
        errors[f"shift {pixels}"] = measure_error(model, shift_images(images, pixels))
    for name, variant in build_pooling_variants(model, trained_model.job.pool).items():
        errors[name] = measure_error(variant, images)
    return errors


def shift_images(images: Tensor, pixels: int) -> Tensor:
    """Shift `images` of shape (N, H, W, C) down and to the right, replicating the first row and column."""
    for dim in (1, 2):
        source_indices = (torch.arange(images.shape[dim], device=images.device) - pixels).clamp(min=0)
        images = images.index_select(dim, source_indices)
    return images


def build_pooling_variants(model: nn.Module, pool: str) -> dict[str, nn.Module]:
    """Return models with the weights of `model` that pool differently at inference. `model` is not modified."""
    if pool == "max":
        return {"converted": convert(copy.deepcopy(model), strength=1)}
    variants: dict[str, nn.Module] = {}
    modes = POOLING_METHODS[pool].modes if pool in POOLING_METHODS else ()
    for mode in modes:
        variant = copy.deepcopy(model)
        for module in variant.modules():
            if isinstance(module, MomentPool2d | StochasticPool2d):
                module.eval_mode = mode
        variants[mode] = variant
    if pool == "moment":
        assert isinstance(model, nn.Sequential)
        layers = [nn.Sequential(layer.pool, nn.ReLU()) if isinstance(layer, ReluThenPool) else layer for layer in model]
        variants["before ReLU"] = nn.Sequential(*layers)
    return variants


def _extract_first_layer_filters(model: nn.Module) -> Filters:
    """Scale each filter by its largest magnitude to the range 0-255, with 0 at mid-gray."""
    weights = next(model.parameters()).detach().permute(0, 2, 3, 1)
    max_magnitudes = weights.abs().amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-30)
    pixels = (127.5 + 127.5 * weights / max_magnitudes).round().int()
    return Filters(shape=list(weights.shape), values=pixels.flatten().tolist())
