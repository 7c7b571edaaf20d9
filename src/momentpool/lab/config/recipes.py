"""`Recipe`, which holds the model and training hyperparameters, and the recipes of the built-in datasets.

Users' pickles may name `Recipe` and its enums, so their names, fields and module must not change.
"""

# ruff: noqa: RUF009  (`_define_setting` returns a `dataclasses.field`)

from dataclasses import dataclass, field, fields, replace
from enum import StrEnum, auto
from typing import cast

from ..data.builtin import MNIST_SAMPLE_NAME
from ..errors import validate_option

SettingValue = bool | int | float | str
Overrides = dict[str, SettingValue]  # values by the name of a `Recipe` field

_TIMM_PREFIX = "timm:"


class Net(StrEnum):
    """The built-in architectures: the paper's three, and a modern one with batch norm."""

    LENET = auto()
    CIFAR10 = auto()
    CIFAR100 = auto()
    MODERN = auto()


class Lrn(StrEnum):
    """Local response normalization: none, across channels or within each channel."""

    NONE = auto()
    ACROSS = auto()
    WITHIN = auto()


class Pixels(StrEnum):
    """Input normalization. `MODEL` uses the mean and standard deviation of a timm model's pretrained config."""

    UNIT = auto()
    CENTRED = auto()
    STANDARD = auto()
    MODEL = auto()


class Resize(StrEnum):
    """How images are resized. `MODEL` uses the interpolation and center crop of a timm model's pretrained config."""

    STRETCH = auto()
    MODEL = auto()


class Optimizer(StrEnum):
    """SGD with momentum, or AdamW."""

    SGD = auto()
    ADAMW = auto()


class Schedule(StrEnum):
    """The learning rate schedule: step decay, or linear warmup followed by linear decay to 0."""

    STEP = auto()
    TRIANGLE = auto()


def _define_setting[T](default: T, help_text: str, *, minimum: float | None = None, maximum: float = 1_000_000) -> T:
    """Return a dataclass field with its CLI help and bounds. The bounds apply only if `minimum` is given."""
    return field(default=default, metadata={"help": help_text, "minimum": minimum, "maximum": maximum})


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The hyperparameters of a run. Each field is also a CLI option and a keyword of `compare`.

    The defaults are the paper's recipe for MNIST. A stored directory or model that lacks a field gets its default, so
    the default of a new field must keep the earlier behavior.

    Raises:
        LabError: If a value has the wrong type or is out of range.

    Example:
        >>> Recipe(lr=0.1, stepsize=10, gamma=0.5).get_learning_rate(10)
        0.05
    """

    net: Net = _define_setting(Net.LENET, "Built-in architecture: modern, lenet, cifar10 or cifar100.")
    model: str = _define_setting("", "timm:NAME, or a custom module:function.")
    pretrained: bool = _define_setting(False, "Fine-tune a pretrained timm model.")
    lrn: Lrn = _define_setting(Lrn.NONE, "Local response normalization in the paper's models: none, across or within.")
    width: int = _define_setting(32, "Channels in the modern model's first stage.", minimum=1, maximum=1024)
    stages: int = _define_setting(3, "Stages of the modern model, with pooling between them.", minimum=2, maximum=8)
    convs: int = _define_setting(2, "Convolutions per stage of the modern model.", minimum=1, maximum=8)
    dropout: float = _define_setting(0.0, "Dropout probability before the last layer.", minimum=0, maximum=0.99)
    strength: float = _define_setting(
        1.0, "0 is max pooling. Default: 0.25 with batch norm, else 1.", minimum=0, maximum=1
    )
    swap_stride_1: bool = _define_setting(True, "Also replace a --model's max pools with stride 1.")
    swap_same_padding: bool = _define_setting(False, "Also replace timm's MaxPool2dSame.")
    ramp: float = _define_setting(0.0, "Fraction of training over which the strength rises.", minimum=0, maximum=1)
    pixels: Pixels = _define_setting(Pixels.UNIT, "Input normalization: unit, centred, standard, or model (timm's).")
    resize: Resize = _define_setting(Resize.STRETCH, "stretch, or model for timm's interpolation and center crop.")
    flip: bool = _define_setting(False, "Random horizontal flip.")
    crop: int = _define_setting(0, "Random crop with N pixels of padding.", minimum=0, maximum=1024)
    epochs: int = _define_setting(100, "Number of training epochs.", minimum=1)
    batch_size: int = _define_setting(64, "Images per optimizer step.", minimum=1)
    optimizer: Optimizer = _define_setting(Optimizer.SGD, "sgd or adamw.")
    lr: float = _define_setting(0.01, "Peak learning rate.", minimum=0)
    schedule: Schedule = _define_setting(
        Schedule.STEP, "Learning rate schedule: step (step decay) or triangle (linear warmup, then linear decay to 0)."
    )
    warmup: float = _define_setting(0.2, "Warmup fraction of the triangle schedule.", minimum=0, maximum=0.99)
    stepsize: int = _define_setting(0, "Epochs between learning rate decays; 0 keeps it constant.", minimum=0)
    gamma: float = _define_setting(0.01, "Factor of each learning rate decay.", minimum=0, maximum=1)
    momentum: float = _define_setting(0.9, "Momentum factor.", minimum=0, maximum=1)
    weight_decay: float = _define_setting(0.0005, "Weight decay coefficient.", minimum=0)
    label_smoothing: float = _define_setting(0.0, "Label smoothing of the loss.", minimum=0, maximum=0.99)
    bias_lr_mult: float = _define_setting(2.0, "Learning rate multiplier of biases and batch norm scales.", minimum=0)
    last_decay_mult: float = _define_setting(1.0, "Weight decay multiplier of the last layer.", minimum=0)

    def __post_init__(self) -> None:
        for setting in fields(self):
            minimum = setting.metadata["minimum"]
            maximum = setting.metadata["maximum"]
            value: object = validate_option(
                setting.name, getattr(self, setting.name), cast(type, setting.type), minimum, maximum
            )
            object.__setattr__(self, setting.name, value)

    @property
    def has_paper_architecture(self) -> bool:
        """Whether the model is one of the paper's three architectures."""
        return self.net != Net.MODERN and not self.model

    @property
    def timm_name(self) -> str:
        """The NAME of `--model timm:NAME`, or an empty string for any other model."""
        return self.model.removeprefix(_TIMM_PREFIX) if self.model.startswith(_TIMM_PREFIX) else ""

    def get_strength(self, epoch: float) -> float:
        """Return the pooling strength after `epoch` epochs, which may be fractional."""
        if not self.ramp:
            return self.strength
        return self.strength * min(epoch / (self.ramp * self.epochs), 1)

    def get_learning_rate(self, epoch: float) -> float:
        """Return the learning rate after `epoch` epochs, which may be fractional."""
        if self.schedule == Schedule.STEP:
            decay_count = epoch // self.stepsize if self.stepsize else 0
            return self.lr * self.gamma**decay_count
        progress = epoch / self.epochs
        if progress < self.warmup:
            return self.lr * (progress / self.warmup)
        return self.lr * ((1 - progress) / (1 - self.warmup))


SETTING_NAMES = tuple(setting.name for setting in fields(Recipe))

MNIST = Recipe()
# `lrn` and `last_decay_mult` are those of Caffe's example, which had the lowest validation error.
CIFAR10 = replace(
    MNIST,
    net=Net.CIFAR10,
    lrn=Lrn.WITHIN,
    last_decay_mult=250,
    pixels=Pixels.CENTRED,
    epochs=120,
    batch_size=100,
    lr=0.001,
    stepsize=100,
    weight_decay=0.004,
)
CIFAR100 = replace(CIFAR10, net=Net.CIFAR100, epochs=300)
# Tuned on images of the full MNIST training set that are not in the sample.
MNIST_SAMPLE = replace(MNIST, epochs=12, lr=0.05, stepsize=10, gamma=0.1)
MNIST_SAMPLE_SHORT = replace(MNIST_SAMPLE, epochs=3, stepsize=2)  # nine runs take a minute on two slow cores
MODERN = Recipe(net=Net.MODERN, pixels=Pixels.STANDARD, schedule=Schedule.TRIANGLE, label_smoothing=0.1, bias_lr_mult=1)
# Tuned on 5,000 validation images from CIFAR-10's training set.
MODERN_CIFAR = replace(MODERN, epochs=50, batch_size=256, lr=0.1, flip=True, crop=4)

BUILTIN_DATASET_RECIPES = {
    MNIST_SAMPLE_NAME: MNIST_SAMPLE,
    "mnist": MNIST,
    "fashion-mnist": MNIST,
    "cifar10": CIFAR10,
    "cifar100": CIFAR100,
}
