"""Converts timm models, and measures how conversion changes pretrained outputs. Requires timm and scikit-image."""

import copy
import warnings

import skimage.data
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from timing import print_header, print_row
from torch import Tensor, nn
from torchvision.transforms import RandomResizedCrop

from momentpool import MomentPool2d, convert

PHOTO_LOADERS = [
    skimage.data.astronaut,
    skimage.data.chelsea,
    skimage.data.coffee,
    skimage.data.rocket,
    skimage.data.immunohistochemistry,
    skimage.data.hubble_deep_field,
]
CROPS_PER_PHOTO = 20
BATCH_SIZE = 10
UNTRAINED_MODELS = ["vgg11", "densenet121", "inception_v3", "resnet26d", "dla34", "resnetv2_50x1_bit", "convnext_atto"]
PRETRAINED_MODELS = ["resnet18.a1_in1k", "resnet50.a1_in1k"]


def print_conversion_result(model_name: str) -> None:
    """Print the number of converted pools, the messages of `convert`, and whether all gradients are finite."""
    model = timm.create_model(model_name)
    original_keys = list(model.state_dict())
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        try:
            convert(model, calls=True)
        except ValueError as error:
            print_row(model_name, 0, error, "")
            return
    assert [key for key in model.state_dict() if "momentpool" not in key] == original_keys
    model(torch.rand(2, 3, 128, 128)).sum().backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    has_finite_gradients = all(gradient is not None and gradient.isfinite().all() for gradient in gradients)
    converted_count = sum(isinstance(module, MomentPool2d) for module in model.modules())
    messages = " ".join(str(warning.message) for warning in caught_warnings)
    print_row(model_name, converted_count, messages, "runs" if has_finite_gradients else "FAILS")


def load_random_crops(model: nn.Module) -> Tensor:
    """Return a batch of random crops of the photos, with the preprocessing that `model` expects."""
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    crop = RandomResizedCrop(256, scale=(0.4, 1))
    photos = [Image.fromarray(load_photo()) for load_photo in PHOTO_LOADERS]
    return torch.stack([preprocess(crop(photo)) for _ in range(CROPS_PER_PHOTO) for photo in photos])


@torch.no_grad()
def compute_logits(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in images.split(BATCH_SIZE)])


def center_logits(logits: Tensor) -> Tensor:
    return logits - logits.mean(dim=1, keepdim=True)


def print_output_agreement(model_name: str) -> None:
    """Print the agreement between the logits of a pretrained model and those of its conversions."""
    model = timm.create_model(model_name, pretrained=True).eval()
    images = load_random_crops(model)
    original_logits = compute_logits(model, images)
    converted_model = convert(copy.deepcopy(model))
    for eval_mode, strength in [("expected", 0), ("expected", 0.25), ("expected", 1), ("nearest", 1)]:
        convert(converted_model, eval_mode=eval_mode, strength=strength)
        logits = compute_logits(converted_model, images)
        top1_agreement = (logits.argmax(dim=1) == original_logits.argmax(dim=1)).float().mean()
        correlation = F.cosine_similarity(center_logits(original_logits), center_logits(logits)).mean()
        is_identical = torch.equal(original_logits, logits)
        print_row(model_name, eval_mode, strength, f"{100 * top1_agreement:.0f}", f"{correlation:.2f}", is_identical)


def main() -> None:
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, timm {timm.__version__}")
    print_header("Model", "swapped", "what convert said", "a training step")
    for model_name in UNTRAINED_MODELS:
        print_conversion_result(model_name)
    print_header("Model", "eval_mode", "strength", "same top class, %", "correlation of logits", "identical")
    for model_name in PRETRAINED_MODELS:
        print_output_agreement(model_name)


if __name__ == "__main__":
    main()
