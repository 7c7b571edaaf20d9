"""Times the CIFAR-10 training step of `momentpool.lab` against plain PyTorch, and against its convolutions alone."""

import argparse
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from timing import Workload, describe_machine, print_header, print_row, time_interleaved
from torch import Tensor, nn

from momentpool.lab.config import recipes
from momentpool.lab.data.dataset import Dataset, Split
from momentpool.lab.training.allocator import disable_malloc_trimming
from momentpool.lab.training.batches import DeviceData
from momentpool.lab.training.device import DeviceContext, create_device_context
from momentpool.lab.training.trainer import Trainer

BATCH_SIZE = 100
IMAGE_COUNT = 5000
CLASS_COUNT = 10
WARMUP_STEP_COUNT = 5
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


class WithinChannelLrn(nn.Module):
    """Local response normalization over 3x3 spatial neighborhoods, in plain PyTorch."""

    def forward(self, x: Tensor) -> Tensor:
        return x * (1 + 5e-5 * F.avg_pool2d(x * x, 3, stride=1, padding=1)) ** -0.75


def create_plain_pytorch_step(device: str) -> Workload:
    """Return a training step of the same architecture in float32, with contiguous tensors and PyTorch's layers."""
    layers = []
    for stage_index, in_channels in enumerate([3, 64, 64]):
        layers += [nn.Conv2d(in_channels, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True)]
        if stage_index < 2:
            layers.append(WithinChannelLrn())
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, CLASS_COUNT)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9, weight_decay=0.004)
    images = torch.randn(BATCH_SIZE, 3, 32, 32, device=device)
    labels = torch.randint(CLASS_COUNT, (BATCH_SIZE,), device=device)

    def run_step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return run_step


def create_convolutions_step(context: DeviceContext) -> Workload:
    """Return the forward and backward pass of the three convolutions, in the trainer's memory format and dtype."""
    to_kwargs = {"device": context.device, "dtype": DTYPES[context.precision], "memory_format": torch.channels_last}
    stages = []
    for in_channels, image_size in [(3, 32), (64, 16), (64, 8)]:
        convolution = nn.Conv2d(in_channels, 64, 5, padding=2).to(**to_kwargs)
        x = torch.randn(BATCH_SIZE, in_channels, image_size, image_size).to(**to_kwargs)
        grad_output = torch.randn(BATCH_SIZE, 64, image_size, image_size).to(**to_kwargs)
        differentiated_tensors = list(convolution.parameters())
        if in_channels > 3:  # the images need no gradient
            differentiated_tensors.append(x.requires_grad_())
        stages.append((convolution, x, differentiated_tensors, grad_output))

    def run_step() -> None:
        for convolution, x, differentiated_tensors, grad_output in stages:
            torch.autograd.grad(convolution(x), differentiated_tensors, grad_output)

    return run_step


def create_trainer_step(context: DeviceContext, pool_name: str, lrn: str) -> Workload:
    """Return a step of `Trainer` on random images."""
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (IMAGE_COUNT, 32, 32, 3), dtype=np.uint8)
    labels = rng.integers(0, CLASS_COUNT, IMAGE_COUNT)
    split = Split(images, labels)
    dataset = Dataset("noise", "", CLASS_COUNT, split, split)
    data = DeviceData(dataset, recipes.CIFAR10.pixels, context.device)
    trainer = Trainer(data, replace(recipes.CIFAR10, lrn=lrn), context, pool_name, seed=0)
    indices = torch.randperm(IMAGE_COUNT)[:BATCH_SIZE].to(context.device)
    for _ in range(WARMUP_STEP_COUNT):
        trainer.step(indices)
    return lambda: trainer.step(indices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument(
        "--lrn", default="within", choices=["within", "across"], help="the trainer's local response normalization"
    )
    options = parser.parse_args()
    disable_malloc_trimming()
    context = create_device_context(options.device)
    float32_context = create_device_context(options.device, "float32")
    baseline_name = f"lab, moment, {context.precision}"
    workloads = {
        baseline_name: create_trainer_step(context, "moment", options.lrn),
        f"lab, max, {context.precision}": create_trainer_step(context, "max", options.lrn),
        "lab, moment, float32": create_trainer_step(float32_context, "moment", options.lrn),
        "plain PyTorch, max, float32": create_plain_pytorch_step(options.device),
    }
    if options.device == "cpu":  # on a GPU, this would measure launch overhead
        workloads[f"torch's convolutions alone, {context.precision}"] = create_convolutions_step(context)
    timings = time_interleaved(workloads, options.device, seconds=3 if options.device == "cpu" else 0.3)
    print(describe_machine(options.device))
    print_header("Step", "ms", "over the first")
    for name, timing in timings.items():
        print_row(name, timing, f"{timing.median_ms / timings[baseline_name].median_ms:.2f}")


if __name__ == "__main__":
    main()
