"""Scripts that read, assign or hook gradients compute what one process does, or raise."""

import copy

import pytest
import torch
from small_job import Job
from torch import nn
from torch.testing import assert_close

import oarlock.distributed as dist
from oarlock.base.errors import UsageError
from oarlock.comm.world import transport_of


def assigning_grad_data(job):
    for _ in range(3):
        job.loss().backward()
        for each in job.parameters:
            each.grad.data = each.grad.data.clamp(-0.1, 0.1)
        job.optimizer.step()


def assigning_grad(job):
    for _ in range(3):
        job.loss().backward()
        for each in job.parameters:
            each.grad = each.grad.sign()
        job.optimizer.step()


def with_gradients_in_a_flat_buffer(job):
    flat = torch.zeros(sum(sizes := [each.numel() for each in job.parameters]))
    for each, piece in zip(job.parameters, flat.split(sizes), strict=True):
        each.grad = piece.view_as(each)
    for _ in range(3):
        job.loss().backward()
        job.seen.append(flat.clone())
        job.optimizer.step()
        flat.zero_()


def keeping_gradients(job):
    forms = [lambda x: x, lambda x: x.data, lambda x: x.flatten()[1:], lambda x: x.numpy()]
    for _ in range(4):
        job.steps(1)
        job.seen += [form(x.grad) for form, x in zip(forms, job.parameters, strict=True)]


def keeping_gradients_on_one_rank(job):
    job.steps(1)
    kept = [each.grad for each in job.parameters if job.way == "alone" or dist.get_rank() == 1]
    before = copy.deepcopy(kept)
    job.steps(2)
    assert_close(kept, before, rtol=0, atol=0)


def with_a_kept_gradient_in_the_loss(job):
    job.steps(1)
    kept = job.parameters[2].grad
    job.optimizer.zero_grad()
    penalty = (job.parameters[0] * kept.T).sum()
    (penalty + job.loss()).backward()
    job.optimizer.step()


def stepping_in_backward(job):
    optimizers = {each: torch.optim.Adam([each], 0.1) for each in job.parameters}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    handles = [each.register_post_accumulate_grad_hook(update) for each in job.parameters]
    for _ in range(3):
        job.loss().backward()
    for each in handles:
        each.remove()
    job.steps(1)


def clipping_in_hooks(job):
    for each in job.parameters:
        each.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    job.parameters[0].register_hook(job.seen.append)
    for _ in range(3):
        job.loss().backward()
        job.optimizer.step()


def masking_in_hooks_while_accumulating(job):
    def halve(parameter):
        parameter.grad /= 2

    job.parameters[0].register_hook(torch.tril)
    job.parameters[1].register_hook(lambda gradient: gradient + 0.1 * job.parameters[1].data)
    job.parameters[2].register_post_accumulate_grad_hook(halve)
    with torch.enable_grad() if job.way == "alone" else job.model.no_sync():
        job.loss().backward()
    job.loss().backward()
    job.optimizer.step()
    job.steps(1)


def clipping_in_hooks_of_chosen_inputs(job):
    for each in job.parameters:
        each.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    for _ in range(2):
        job.loss().backward(inputs=job.parameters)
        job.optimizer.step()
    assert torch.autograd.grad(100 * job.loss(), job.parameters[0])[0].abs().max() == 0.05


def scaling_in_hooks_without_the_wrapper(job):
    job.wrapper, job.model = job.model, job.layers
    for each in job.parameters:
        each.register_hook(lambda gradient: 2 * gradient)
    for inputs in (None, None, job.parameters):
        job.loss().backward(inputs=inputs)
        job.optimizer.step()


def clipping_in_new_hooks_without_the_wrapper(job):
    job.wrapper, job.model = job.model, job.layers
    job.steps(1)
    for each in job.parameters:
        each.register_hook(job.seen.append)
        each.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    job.steps(1)
    job.seen.sort(key=torch.Tensor.numel)
    del job.seen[2:]  # The two weights are of one size, and may come in either order.


def watching_on_one_rank(job):
    if job.way == "alone" or dist.get_rank() == 0:
        job.parameters[0].register_hook(lambda gradient: None)
        job.parameters[1].register_post_accumulate_grad_hook(lambda parameter: None)
    for _ in range(4):
        job.loss().backward()
        job.optimizer.step()


def averaging_by_hand(job):
    with torch.enable_grad() if job.way == "alone" else job.model.no_sync():
        job.loss().backward()
    for each in job.parameters if job.way != "alone" else ():
        dist.all_reduce(each.grad, dist.ReduceOp.AVG)
    job.optimizer.step()


def outcome(script, way, overlaps=False):
    from oarlock.parallel.data_parallel import direct_write

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(direct_write, "_SMALLEST_BYTES", 0)
        if way != "alone":
            patch.setattr(transport_of(None), "overlaps", overlaps)
        script(job := Job(way))
    return [each.detach() for each in job.parameters], [*map(torch.as_tensor, job.seen)]


@pytest.mark.parametrize("transport", [("shm", False), ("shm", True), ("gloo", True)], ids=str)
@pytest.mark.parametrize(
    "script",
    [
        *(assigning_grad_data, assigning_grad, with_gradients_in_a_flat_buffer, keeping_gradients),
        *(keeping_gradients_on_one_rank, with_a_kept_gradient_in_the_loss, stepping_in_backward),
        *(clipping_in_hooks, masking_in_hooks_while_accumulating, watching_on_one_rank),
        *(scaling_in_hooks_without_the_wrapper, averaging_by_hand),
        *(clipping_in_hooks_of_chosen_inputs, clipping_in_new_hooks_without_the_wrapper),
    ],
)
def test_a_script_does_what_one_process_does(ranks, script, transport):
    backend, overlaps = transport
    found = ranks(3, backend).run(outcome, script, "replicated", overlaps)
    assert_close(found, [outcome(script, "alone")] * 3)


@pytest.mark.parametrize(
    "script", [clipping_in_hooks_of_chosen_inputs, clipping_in_new_hooks_without_the_wrapper]
)
def test_hooks_wait_for_scattered_gradients(ranks, script):
    assert_close(ranks(3, "shm").run(outcome, script, "os_g"), [outcome(script, "alone")] * 3)


def test_a_hook_from_before_the_wrapping_can_be_removed(ranks):
    def on_each_rank():
        layer, seen = nn.Linear(1, 1), []
        handle, model = layer.bias.register_hook(seen.append), dist.DataParallel(layer)
        for _ in range(2):
            (model(torch.ones(1)) * dist.get_rank()).backward()
            handle.remove()
        return seen

    assert_close(ranks(3, "shm").run(on_each_rank), [[torch.ones(1)]] * 3)


def test_a_gradient_that_nobody_keeps_stays_in_its_bucket(ranks):
    def on_each_rank():
        job, addresses = Job("replicated"), set()
        for _ in range(3):
            job.steps(1)
            addresses.add(tuple(each.grad.data_ptr() for each in job.parameters))
        storage = job.parameters[0].grad.untyped_storage()
        return len(addresses), storage.resizable()

    assert ranks(3, "shm").run(on_each_rank) == [(1, False)] * 3


class TestAStepOnLocalGradientsIsRefused:
    @pytest.mark.parametrize("way", ["replicated", "os"])
    def test_after_only_no_sync(self, ranks, way):
        def on_each_rank():
            (job := Job(way)).steps(1)
            job.optimizer.zero_grad(set_to_none=False)
            with job.model.no_sync():
                job.loss().backward()
            with pytest.raises(UsageError, match=r"0\.weight differs.*outside no_sync"):
                job.optimizer.step()

        ranks(3, "shm").run(on_each_rank)

    @pytest.mark.parametrize("is_on_total", [False, True])
    def test_that_a_hook_has_clipped(self, ranks, is_on_total):
        def clip(parameter):
            parameter.grad.data.clamp_(-1e-3, 1e-3)

        def on_each_rank():
            weight = (job := Job("replicated")).parameters[2]
            if is_on_total:
                weight.register_post_accumulate_grad_hook(clip)
            else:
                weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
            with job.model.no_sync():
                (job.loss() * (dist.get_rank() == 1)).backward()
            with pytest.raises(UsageError, match=r"hook on 2\.weight is not linear.*no_sync"):
                (0 * job.loss()).backward()

        ranks(3, "shm").run(on_each_rank)

    def test_from_autograd_grad(self, ranks):
        def on_each_rank():
            weight = (job := Job("replicated")).parameters[2]
            (weight.grad,) = torch.autograd.grad(job.loss(), weight)
            with pytest.raises(UsageError, match=r"2\.weight differs.*autograd\.grad"):
                job.optimizer.step()

        ranks(3, "shm").run(on_each_rank)

    def test_in_a_hook_that_cannot_wait(self, ranks):
        def on_each_rank():
            job = Job("replicated")
            job.layers[1].register_full_backward_hook(lambda *_: job.optimizer.step())
            transport_of(None).overlaps = False
            with pytest.raises(UsageError, match="steps inside backward"):
                job.loss().backward()

        ranks(3, "shm").run(on_each_rank)
