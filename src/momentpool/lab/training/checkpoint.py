"""Checkpoints at the end of an epoch, from which a run resumes with the results of an uninterrupted one."""

from dataclasses import asdict

import torch

from ..serialization.archives import Archive
from .device import describe_hardware
from .trainer import Epoch, Trainer


def create_checkpoint(trainer: Trainer) -> Archive:
    """Return a copy of the trainer's history, weights, optimizer state and RNG states."""
    device = trainer.context.device
    rng_states = {"batches": trainer.batch_generator.get_state(), "cpu": torch.get_rng_state()}
    if device.type != "cpu":
        rng_states[device.type] = torch.get_device_module(device).get_rng_state(device)
    header = {
        "history": [asdict(epoch) for epoch in trainer.history],
        "earlier_hardware": trainer.earlier_hardware,
        **trainer.context.describe_environment(),
    }
    return Archive.from_groups(
        header, net=trainer.model.state_dict(), velocity=trainer.optimizer.state_dict(), generator=rng_states
    )


def restore_checkpoint(trainer: Trainer, checkpoint: Archive) -> None:
    """Load a result of `create_checkpoint` into `trainer`, and record the earlier hardware if it was different."""
    header = checkpoint.header
    device = trainer.context.device
    trainer.history = [Epoch(**epoch) for epoch in header["history"]]
    trainer.earlier_hardware = list(header.get("earlier_hardware", []))
    hardware = header.get("hardware")  # absent in format version 1
    if hardware not in (None, describe_hardware(device)):
        segment = {"hardware": hardware, "versions": header["versions"], "last_epoch": len(trainer.history)}
        trainer.earlier_hardware.append(segment)

    trainer.model.load_state_dict(checkpoint.get_group("net"))
    trainer.optimizer.load_state_dict(checkpoint.get_group("velocity"))
    rng_states = checkpoint.get_group("generator")
    trainer.batch_generator.set_state(rng_states["batches"])
    torch.set_rng_state(rng_states["cpu"])
    if device.type != "cpu" and device.type in rng_states:
        torch.get_device_module(device).set_rng_state(rng_states[device.type], device)
