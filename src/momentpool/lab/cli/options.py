"""Typer declarations of the options that several commands share."""

from collections.abc import Callable
from dataclasses import Field, fields
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.models import OptionInfo

from ..config.precision import Precision
from ..config.recipes import SETTING_NAMES, Recipe
from ..errors import format_option_name

Command = Callable[..., None]

_DATA_PANEL = "Data"
_RUNS_PANEL = "Runs"
# The `Recipe` fields that --help lists, by panel. The others are hidden, and named in `HIDDEN_OPTIONS_EPILOG`.
_SETTINGS_BY_PANEL = {
    "Model": ["model", "pretrained", "net", "width", "dropout", "strength", "ramp"],
    "Training (defaults depend on the dataset)": [
        "epochs",
        "batch_size",
        "optimizer",
        "lr",
        "weight_decay",
        "flip",
        "crop",
    ],
}
_PANEL_BY_SETTING = {name: panel for panel, names in _SETTINGS_BY_PANEL.items() for name in names}
_METAVARS: dict[object, str | None] = {int: "N", float: "X", bool: None}

_HIDDEN_OPTIONS = [format_option_name(name) for name in SETTING_NAMES if name not in _PANEL_BY_SETTING]
HIDDEN_OPTIONS_EPILOG = f"Advanced options, described in docs/cli.md: {', '.join(_HIDDEN_OPTIONS)}."


def _create_option(panel: str, help_text: str, *, metavar: str | None = None, **option_kwargs: Any) -> OptionInfo:
    return Option(help=help_text, metavar=metavar, rich_help_panel=panel, show_default=False, **option_kwargs)


DataDirOption = Annotated[
    Path | None,
    _create_option(
        _DATA_PANEL, "Directory that holds a built-in dataset.", metavar="DIR", exists=True, file_okay=False
    ),
]
DeviceOption = Annotated[str, _create_option(_RUNS_PANEL, "auto, cpu, cuda, cuda:1, mps and so on.", metavar="NAME")]
PrecisionOption = Annotated[
    Precision, _create_option(_RUNS_PANEL, "Training dtype: auto, float32 or bfloat16.", metavar="NAME")
]

# These select a trained model.
RunArgument = Annotated[
    Path, Argument(metavar="RUN", help="The --out directory of train or compare, or a model file in it.")
]
RunPoolOption = Annotated[
    str | None, Option(metavar="NAME", help="Pooling of the model to load.", show_default="moment, or else the first")
]
RunSeedOption = Annotated[int | None, Option(metavar="N", help="Seed of the model to load.", show_default="the lowest")]
RunModelOption = Annotated[str, Option(metavar="NAME", help="The --model that the run was trained with, if any.")]

# The annotation for each keyword-only parameter of `compare`.
_KEYWORD_ANNOTATIONS = {
    "seed": Annotated[int, _create_option(_RUNS_PANEL, "First random seed.", metavar="N")],
    "data_dir": DataDirOption,
    "image_size": Annotated[int | None, _create_option(_DATA_PANEL, "Resize custom images to NxN.", metavar="N")],
    "group": Annotated[
        str | None, _create_option(_DATA_PANEL, "Column to split by, such as a patient ID, or none.", metavar="NAME")
    ],
    "folds": Annotated[bool | None, _create_option(_DATA_PANEL, "5-fold cross-validation, one fold per seed.")],
    "validation": Annotated[int, _create_option(_DATA_PANEL, "Evaluate on N held-out training images.", metavar="N")],
    "out": Annotated[
        Path | None,
        _create_option(_RUNS_PANEL, "Output directory. Pass it again to resume.", metavar="DIR", file_okay=False),
    ],
    "model_version": Annotated[
        str | None, _create_option(_RUNS_PANEL, "Resume although --model's code changed.", metavar="TEXT", hidden=True)
    ],
    "device": DeviceOption,
    "precision": PrecisionOption,
}


def add_training_options(api_function: Callable[..., object]) -> Callable[[Command], Command]:
    """Return a decorator that replaces `**options` in the signature that Typer reads from a command.

    The replacements are the keyword-only parameters of `api_function`, and the fields of `Recipe`.
    """

    def replace_signature(command: Command) -> Command:
        command_signature = signature(command)
        parameters = [
            parameter for parameter in command_signature.parameters.values() if parameter.kind != Parameter.VAR_KEYWORD
        ]
        for parameter in signature(api_function).parameters.values():
            if parameter.kind == Parameter.KEYWORD_ONLY:
                parameters.append(parameter.replace(annotation=_KEYWORD_ANNOTATIONS[parameter.name]))
        parameters += [_create_setting_parameter(setting) for setting in fields(Recipe)]
        command.__signature__ = command_signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return replace_signature


def _create_setting_parameter(setting: Field[object]) -> Parameter:
    """Return the parameter for a `Recipe` field. Its default is None, which means that the option was omitted."""
    panel = _PANEL_BY_SETTING.get(setting.name, "")
    metavar = _METAVARS.get(setting.type, "NAME")
    option = _create_option(panel, setting.metadata["help"], metavar=metavar, hidden=not panel)
    annotation = Annotated[setting.type | None, option]  # type: ignore[name-defined]
    return Parameter(setting.name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
