"""DistributedDataParallel and DTensor, on two ranks."""

import pytest
from subprocesses import TORCHRUN_TWO_RANKS, run_script

pytestmark = pytest.mark.slow

# This function also registers an exit handler that leaves the process group without aborting.
INIT_SCRIPT = """
from momentpool.lab.training.distributed import init_process_group

rank = init_process_group().rank
"""
DTENSOR_SCRIPT = """
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

def check_placements(mesh, images):
    uneven_shards = images
    empty_shards = images.transpose(0, 1)
    unbatched = images[:, 0]
    for tensor in (uneven_shards, empty_shards, unbatched):
        input = tensor.clone().requires_grad_()
        expected = moment_pool2d(input, 3, 2, mode="expected")
        expected.square().sum().backward()
        for placement in (Shard(0), Shard(1), Shard(2), Replicate()):
            sharded_input = distribute_tensor(input.detach(), mesh, [placement]).requires_grad_()
            actual = moment_pool2d(sharded_input, 3, 2, mode="expected")
            actual.square().sum().backward()
            splits_windows = placement.is_shard() and placement.dim >= input.dim() - 2
            assert actual.placements == (Replicate() if splits_windows else placement,)
            torch.testing.assert_close(actual.full_tensor(), expected)
            torch.testing.assert_close(sharded_input.grad.full_tensor(), input.grad)

def check_partial_sums(mesh, images):
    actual = moment_pool2d(DTensor.from_local(images / 2, mesh, [Partial()]), 2, mode="expected")
    torch.testing.assert_close(actual.full_tensor(), moment_pool2d(images, 2, mode="expected"))

def check_only_replicas_sample_alike(mesh, images):
    for seed in (0, rank):
        for placement in (Shard(0), Shard(1), Replicate()):
            torch.manual_seed(seed)
            pool = momentpool.MomentPool2d(2, return_indices=True)
            output, indices = pool(DTensor.from_local(images, mesh, [placement]))
            local_output = output.to_local()
            assert torch.equal(local_output.flatten(1), images.flatten(1).gather(1, indices.to_local().flatten(1)))
            rank_outputs = DTensor.from_local(local_output, mesh, [Shard(0)]).full_tensor().chunk(2)
            assert torch.equal(*rank_outputs) == placement.is_replicate()

def main():
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    images = torch.rand(3, 1, 8, 8).to(memory_format=torch.channels_last)
    check_placements(mesh, images)
    check_partial_sums(mesh, images)
    check_only_replicas_sample_alike(mesh, images)

main()
print("passed")
"""


def test_ddp_averages_gradients(tmp_path):
    body = """
torch.manual_seed(rank)
model = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3), torch.nn.ReLU(), momentpool.MomentPool2d(2))
ddp_model = torch.nn.parallel.DistributedDataParallel(model)
input = torch.rand(4, 1, 8, 8)
for training in (True, False):
    ddp_model.train(training).zero_grad()
    with torch.random.fork_rng([]):
        (grad_sum,) = torch.autograd.grad(model(input).sum(), model[0].weight)
    ddp_model(input).sum().backward()
    torch.distributed.all_reduce(grad_sum)
    torch.testing.assert_close(model[0].weight.grad, grad_sum / 2)
print("passed")
del ddp_model  # it references the process group
"""
    assert run_script(tmp_path, INIT_SCRIPT + body, TORCHRUN_TWO_RANKS).count("passed") == 2


def test_dtensor_input(tmp_path):
    assert run_script(tmp_path, INIT_SCRIPT + DTENSOR_SCRIPT, TORCHRUN_TWO_RANKS).count("passed") == 2
