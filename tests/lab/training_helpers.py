"""Datasets and a device context for the tests of training."""

import numpy as np
import pytest
import torch

from momentpool.lab.config.recipes import Pixels
from momentpool.lab.data.dataset import Dataset, Split
from momentpool.lab.training.batches import DeviceData
from momentpool.lab.training.device import create_device_context

CPU_CONTEXT = create_device_context("cpu", "float32")
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def make_noise_dataset(image_count, image_shape=(6, 5, 3)):
    """Return random images of two classes. The test split is the training split."""
    images = np.random.default_rng(0).integers(256, size=(image_count, *image_shape), dtype=np.uint8)
    split = Split(images, np.arange(image_count) % 2)
    return Dataset("noise", "", 2, split, split)


def make_cpu_data(dataset):
    return DeviceData(dataset, Pixels.STANDARD, CPU_CONTEXT.device)


def clone_parameters(model):
    return [parameter.detach().clone() for parameter in model.parameters()]


def record_training_batches(model):
    """Return a list that receives each input of `model` in training mode."""
    batches = []

    def record_batch(module, inputs):
        if module.training:
            batches.append(inputs[0])

    model.register_forward_pre_hook(record_batch)
    return batches
