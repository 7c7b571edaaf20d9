"""The subcommands, whose docstrings are their help text. Each imports its implementation only when it runs."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, Typer

from .. import api
from ..config.pooling import POOL_NAMES, parse_pooling_config
from ..config.precision import Precision
from ..console import stderr_console, stdout_console
from ..data.builtin import BUILTIN_DATASETS, MNIST_SAMPLE_NAME
from ..errors import LabError
from ..filesystem import write_new_file
from ..report.verdict_text import format_divergence_notes
from ..reproduce.experiments import EXPERIMENT_GROUPS
from ..serialization.results import Results
from .options import (
    HIDDEN_OPTIONS_EPILOG,
    DataDirOption,
    DeviceOption,
    PrecisionOption,
    RunArgument,
    RunModelOption,
    RunPoolOption,
    RunSeedOption,
    add_training_options,
)

if TYPE_CHECKING:
    from ..models import TrainedModel

_DEFAULT_TRAIN_POOL = "moment"

app = Typer(
    help="Test whether moment pooling improves a model on your images, and keep the trained model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

DataArgument = Annotated[
    str,
    Argument(metavar="DATA", help=f"A directory, a .zip, a table, an .npz, or one of {', '.join(BUILTIN_DATASETS)}."),
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from ... import __version__

        stdout_console.print(__version__)
        raise Exit


@app.callback()
def declare_global_options(
    version: Annotated[
        bool, Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Typer reads the options that precede a subcommand from this signature."""


@app.command(epilog=HIDDEN_OPTIONS_EPILOG)
@add_training_options(api.compare)
def compare(
    data: DataArgument = MNIST_SAMPLE_NAME,
    pools: Annotated[
        str | None,
        Option(
            metavar="NAMES",
            help=f"From {', '.join(POOL_NAMES)}. Each may have settings: max,max:dropout=0.3,moment:strength=0.5.",
            show_default=",".join(api.DEFAULT_POOLS),
        ),
    ] = None,
    seeds: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Number of runs per pooling.",
            show_default=f"{api.BUILTIN_DATASET_SEED_COUNT}, or {api.CUSTOM_DATASET_SEED_COUNT} for a custom dataset",
        ),
    ] = None,
    **options: Any,
) -> None:
    """Train the same model with several poolings. With no arguments, use a bundled sample of MNIST, offline."""
    comparison = api.compare(data, pools, seeds, **options)
    _raise_if_diverged(comparison.results)


@app.command(epilog=HIDDEN_OPTIONS_EPILOG)
@add_training_options(api.compare)
def train(
    data: DataArgument,
    pool: Annotated[
        str | None, Option(metavar="NAME", help=f"One of {', '.join(POOL_NAMES)}.", show_default=_DEFAULT_TRAIN_POOL)
    ] = None,
    **options: Any,
) -> None:
    """Train one model with one pooling."""
    if pool is None:
        pools = api.resolve_default_pools(options["out"], [_DEFAULT_TRAIN_POOL])
        pool = pools[0] if len(pools) == 1 else _DEFAULT_TRAIN_POOL
    comparison = api.compare(data, [pool], seeds=1, ddp=True, **options)
    _raise_if_diverged(comparison.results)


@app.command()
def reproduce(
    only: Annotated[
        str,
        Option(
            metavar="NAMES",
            help=f"Comma-separated experiments, from {', '.join(EXPERIMENT_GROUPS)}.",
            show_default="all but choices",
        ),
    ] = "",
    quick: Annotated[bool, Option("--quick", help="A few epochs on a subset of the data: minutes, not hours.")] = False,
    estimate: Annotated[bool, Option("--estimate", help="Only print the estimated training time.")] = False,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Output directory.", file_okay=False, show_default="runs/reproduce[-quick]"),
    ] = None,
    data_dir: DataDirOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = Precision.AUTO,
) -> None:
    """Run the paper's experiments, and write its tables and figures. The same command resumes."""
    from ..reproduce.runner import reproduce_experiments

    output_directory = out or Path("runs", "reproduce-quick" if quick else "reproduce")
    all_results = reproduce_experiments(only, quick, estimate, output_directory, data_dir, device, precision)
    messages = [message for results in all_results for message in format_divergence_notes(results)]
    if messages:
        raise LabError("\n".join(messages))


@app.command()
def predict(
    run: RunArgument,
    images: Annotated[list[Path], Argument(metavar="IMAGE...", help="Image files, or directories of them.")],
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write a new CSV file instead of printing.")] = None,
    pool: RunPoolOption = None,
    seed: RunSeedOption = None,
    model: RunModelOption = "",
) -> None:
    """Classify images with a trained model."""
    from ..predict import Prediction, format_csv, format_lines, predict

    def classify_images() -> list[Prediction]:
        return predict(_load_trained_model(run, pool, seed, model), images)

    if csv:  # spreadsheet programs need the byte order mark of utf-8-sig
        write_new_file(csv, lambda: format_csv(classify_images()).encode("utf-8-sig", errors="replace"))
        stdout_console.print(f"Wrote {csv}")
    else:
        sys.stdout.write(format_lines(classify_images()))


@app.command()
def export(
    run: RunArgument,
    file: Annotated[Path, Argument(metavar="FILE", help="A new .onnx file, or .safetensors for the state dict.")],
    pool: RunPoolOption = None,
    seed: RunSeedOption = None,
    model: RunModelOption = "",
) -> None:
    """Export a trained model as ONNX or as a state dict, with its input normalization and class names."""
    from ..export import export_model

    export_model(_load_trained_model(run, pool, seed, model), file)
    stdout_console.print(f"Wrote {file}")


@app.command()
def explain(
    image: Annotated[Path | None, Argument(metavar="[IMAGE]", show_default="a handwritten digit")] = None,
    out: Annotated[Path, Option(metavar="FILE", help="A new .png, .svg or .pdf file.")] = Path("explain.png"),
) -> None:
    """Plot how moment pooling samples one window of an image, and the output of each pooling."""
    from ..explain import explain

    stdout_console.print(f"Wrote {explain(image, out)}")


def _load_trained_model(run: Path, pool: str | None, seed: int | None, model_name: str) -> "TrainedModel":
    """Load a model, and print its stored test error."""
    from ..models import format_stored_errors, load_model

    trained_model = load_model(run, pool, seed, model_name)
    stderr_console.print(format_stored_errors(run, trained_model.job))
    return trained_model


def _raise_if_diverged(results: Results) -> None:
    messages = format_divergence_notes(results)
    if messages:
        config = parse_pooling_config(results["diverged"][0]["pool"])
        learning_rate = config.settings.get("lr", results["settings"]["lr"])
        raise LabError("\n".join([*messages, f"Try a learning rate (--lr) below {learning_rate:g}."]))
