"""Habits that would part the replicas do what one process does, or raise."""

import copy
import time
import warnings
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import oarlock
import oarlock.distributed as dist
from oarlock.base.errors import CollectiveMismatchError, UsageError
from oarlock.comm.world import transport_of

LEVELS = ["os", "os_g", "p_g_os"]


class Job:
    """The same script, as one process or on three ranks."""

    def __init__(self, way, *more_layers):
        torch.manual_seed(0)
        self.way, self.seen = way, []
        self.model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), *more_layers, nn.Linear(6, 4))
        self.layers, self.optimizer = self.model, torch.optim.SGD(self.model.parameters(), 0.1)
        if way == "replicated":
            self.model = dist.DataParallel(self.model, comm_buffer_size=1e-4)
        elif way != "alone":
            self.model, self.optimizer, _ = dist.group_sharded_parallel(
                self.model, self.optimizer, way, segment_size=10
            )
        self.parameters = list(self.model.parameters())
        self._data = torch.Generator().manual_seed(1)

    def loss(self):
        x = torch.randn(6, 4, generator=self._data)
        x = x if self.way == "alone" else x.chunk(3)[dist.get_rank()]
        return F.mse_loss(self.model(x), x)

    def steps(self, count):
        for _ in range(count):
            self.optimizer.zero_grad()
            self.loss().backward()
            self.optimizer.step()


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
        clipping_in_hooks_of_chosen_inputs,
    ],
)
def test_a_habit_does_what_one_process_does(ranks, script, transport):
    backend, overlaps = transport
    found = ranks(3, backend).run(outcome, script, "replicated", overlaps)
    assert_close(found, [outcome(script, "alone")] * 3)


def test_hooks_of_chosen_inputs_wait_for_scattered_gradients(ranks):
    found = ranks(3, "shm").run(outcome, clipping_in_hooks_of_chosen_inputs, "os_g")
    assert_close(found, [outcome(clipping_in_hooks_of_chosen_inputs, "alone")] * 3)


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


class Centred(nn.Module):
    def __init__(self, persistent=True):
        super().__init__()
        self.register_buffer("centre", torch.zeros(6), persistent)

    def forward(self, x):
        self.centre = 0.9 * self.centre + 0.1 * x.detach().mean(0)
        return x - self.centre


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ones", torch.ones(2, 1), persistent=False)

    def forward(self, x):
        if len(x) > len(self.ones):
            self.ones = torch.ones(len(x), 1)
        return x * self.ones[: len(x)]


def flip_a_bit(tensor):
    tensor.data.view(torch.int32).view(-1)[-1] ^= 1


class TestTheCheck:
    @pytest.mark.parametrize("way", ["replicated", *LEVELS])
    @pytest.mark.parametrize("persistent", [True, False])
    def test_a_buffer_that_forward_writes_is_named_at_once(self, ranks, way, persistent):
        def on_each_rank():
            job = Job(way, Centred(persistent))
            with pytest.raises(
                CollectiveMismatchError, match=r"step 1: 2\.centre differs.*no_sync"
            ):
                job.steps(1)

        ranks(3, "shm").run(on_each_rank)

    def test_one_bit_is_found_late_in_a_run(self, ranks, backend):
        def on_each_rank():
            job = Job("replicated", nn.Linear(6, 6).requires_grad_(False))
            job.steps(70)
            if dist.get_rank() == 1:
                flip_a_bit(job.layers[2].bias)
            message = r"2\.bias differs between ranks 0, 2 and rank 1"
            with pytest.raises(CollectiveMismatchError, match=message):
                job.steps(128 - 70)  # no interval is longer than the run so far

        ranks(3, backend).run(on_each_rank)

    def test_an_optimizers_state_shows_in_its_parameter(self, ranks):
        def on_each_rank():
            job = Job("replicated")
            job.optimizer = torch.optim.Adam(job.parameters)
            job.steps(2)
            job.optimizer.state[job.parameters[3]]["exp_avg"] += dist.get_rank() == 2
            with pytest.raises(CollectiveMismatchError, match=r"2\.bias .* 0, 1 and rank 2\. "):
                job.steps(2)

        ranks(3, "shm").run(on_each_rank)

    @pytest.mark.parametrize("way", ["replicated", "os_g"])
    def test_what_may_differ_is_left_alone(self, ranks, way):
        def on_each_rank():
            (marked := Centred()).centre.no_sync = True
            job = Job(way, nn.BatchNorm1d(6), Cached(), marked)
            for _ in range(4):
                job.steps(1)
                if dist.get_rank() == 0:
                    with torch.no_grad():
                        job.model(torch.randn(5, 4))
            return job.layers[2].running_mean, marked.centre

        first, second, _ = ranks(3, "shm").run(on_each_rank)
        assert not any(map(torch.equal, first, second))

    def test_ranks_that_round_differently_are_brought_together(self, ranks):
        def on_each_rank():
            job, threads = Job("replicated"), torch.get_num_threads()
            if dist.get_rank() == 1:
                torch.set_num_threads(threads + 1)
                flip_a_bit(job.parameters[0])
            try:
                job.steps(1)
                weight = job.parameters[0].detach().clone()
                job.parameters[0].data += 1e-3 * dist.get_rank()
                with pytest.raises(CollectiveMismatchError, match=r"0\.weight differs"):
                    job.steps(1)
            finally:
                torch.set_num_threads(threads)
            return weight

        first, second, _ = ranks(3, "shm").run(on_each_rank)
        assert torch.equal(first, second)

    def test_small_steps_on_other_data_are_not_taken_for_rounding(self, ranks):
        def on_each_rank():
            layer = dist.shard_layer(nn.Linear(4, 3), dist.ProcessMesh(range(3)))
            optimizer, threads = (
                torch.optim.AdamW(layer.parameters(), 1e-5),
                torch.get_num_threads(),
            )
            torch.manual_seed(dist.get_rank())
            torch.set_num_threads(2)
            try:
                with pytest.raises(CollectiveMismatchError, match="parted by step 2"):  # noqa: PT012
                    for _ in range(2):
                        layer(torch.randn(5, 4)).square().sum().backward()
                        optimizer.step()
            finally:
                torch.set_num_threads(threads)

        ranks(3, "shm").run(on_each_rank)

    def test_a_flag_turns_it_off(self, ranks):
        def on_each_rank():
            oarlock.set_flags({"FLAGS_check_replicas": False})
            try:
                (job := Job("replicated", Centred())).steps(2)
            finally:
                oarlock.set_flags({"FLAGS_check_replicas": True})
            return job.layers[2].centre

        assert not torch.equal(*ranks(3, "shm").run(on_each_rank)[:2])

    @pytest.mark.parametrize("beside", ["a wrapper", "distributed tensors"])
    @pytest.mark.parametrize("may_differ", [False, True])
    def test_a_plain_parameter_that_nothing_averages(self, ranks, beside, may_differ):
        def on_each_rank():
            layer, scale = nn.Linear(4, 3), nn.Parameter(torch.ones(2))
            scale.no_sync = may_differ
            if beside == "a wrapper":
                layer = dist.DataParallel(layer)
            else:
                mesh = dist.ProcessMesh([0, 1, 2])
                layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(0)])
            optimizer = torch.optim.SGD([*layer.parameters(), scale], 0.1)
            (scale.sum() * dist.get_rank()).backward()
            optimizer.step()
            if not may_differ:
                with pytest.raises(
                    CollectiveMismatchError, match=r"shape \[2\]\) differs.*no_sync"
                ):
                    optimizer.step()
            optimizer.step()

        ranks(3, "shm").run(on_each_rank)

    def test_under_to_static(self, ranks):
        def on_each_rank():
            job, x = Job("alone"), torch.randn(6, 4)
            job.layers[0].requires_grad_(False)
            step = dist.to_static(job.model, None, F.mse_loss, job.optimizer)
            step(x, x)
            if dist.get_rank() == 2:
                flip_a_bit(job.layers[0].bias)
            with pytest.raises(CollectiveMismatchError, match=r"0\.bias .* 0, 1 and rank 2"):
                step(x, x)

        ranks(3, "shm").run(on_each_rank)

    @pytest.mark.parametrize("wrap", [dist.shard_optimizer, lambda optimizer: optimizer])
    def test_along_one_axis_of_a_mesh(self, ranks, wrap):
        def on_each_rank():
            mesh, layer = dist.ProcessMesh([[0, 1], [2, 3]]), nn.Linear(4, 5)
            layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Replicate(), dist.Shard(0)])
            dist.shard_layer(layer, mesh)
            optimizer = wrap(torch.optim.Adam(layer.parameters()))
            layer(
                dist.shard_tensor(torch.ones(2, 4), mesh, [dist.Replicate()] * 2)
            ).sum().backward()
            optimizer.step()
            if dist.get_rank() == 3:
                flip_a_bit(layer.weight.to_local())
            with pytest.raises(CollectiveMismatchError, match=r": weight .* rank 1 and rank 3\. "):
                optimizer.step()

        ranks(4, "shm").run(on_each_rank)


class Noisy(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant, self.scale = reentrant, nn.Parameter(torch.ones(64))

    def forward(self, x):
        if self.reentrant is None:
            return F.dropout(x * self.scale)
        return checkpoint(F.dropout, x * self.scale, use_reentrant=self.reentrant)


def all_differ(tensors):
    return len({tuple(each.flatten()[:64].tolist()) for each in tensors}) == len(tensors)


class Moody(nn.Module):
    """Its draws are for the whole batch."""

    def __init__(self):
        super().__init__()
        self.layer, self.spread = nn.Linear(6, 6), nn.Parameter(torch.zeros(6, 6))
        self.register_buffer("shift", torch.zeros(6))

    def forward(self, x):
        spread = F.softplus(self.spread)
        noise = spread * torch.randn_like(spread) + torch.rand(self.spread.shape)
        x = F.linear(x, F.dropout(self.layer.weight) + 0.1 * noise, self.shift.normal_())
        return x if torch.rand([]) < 0.5 else self.layer(x) * torch.empty(1).uniform_()


class TestADrawForTheWholeBatch:
    @pytest.mark.parametrize("way", ["os", "p_g_os"])
    def test_is_that_of_one_process(self, ranks, way):
        def train(way):
            torch.manual_seed(1)
            (job := Job(way, Moody())).steps(6)
            model = job.model if way == "alone" else job.model.gather_model()
            return model.state_dict(), torch.rand(())

        assert_close(ranks(3, "shm").run(train, way), [train("alone")] * 3)

    def test_is_told_from_that_for_one_sample(self, ranks):
        class Both(nn.Linear):
            def forward(self, x):
                return super().forward(x), torch.rand(1), x.new_empty(len(x), 1).uniform_()

        def on_each_rank():
            torch.manual_seed(0)
            model, rank, found = dist.DataParallel(Both(2, 2)), dist.get_rank(), []
            for sizes in ([2, 3, 2], [1, 1, 2], [1, None, 1], [1, 1, 1]):
                loss = 0.0
                if size := sizes[rank]:
                    y, *draws = model(torch.ones(size, 2))
                    loss = y.mean()
                    found += [draws] if all(sizes) else []
                dist.weighted_mean(loss, size or 0).backward()
            return found

        for step in zip(*ranks(3, "shm").run(on_each_rank), strict=True):
            coins, noise = zip(*step, strict=True)
            assert coins[0] == coins[1] == coins[2]
            assert all_differ([each[0] for each in noise])

    @pytest.mark.parametrize("reentrant", [True, False])
    def test_is_refused_inside_a_checkpoint(self, ranks, reentrant):
        class Checkpointed(Moody):
            def forward(self, x):
                return checkpoint(super().forward, x, use_reentrant=reentrant)

        def on_each_rank():
            with pytest.raises(UsageError, match=r"randn_like once for the whole batch.*outside"):
                Job("replicated", Checkpointed()).loss()

        ranks(3, "shm").run(on_each_rank)


class TestDropout:
    @pytest.mark.parametrize("way", ["replicated", "os_g"])
    def test_masks_differ_and_the_scripts_draws_stay_alike(self, ranks, way):
        def on_each_rank():
            model = Noisy()
            if way == "replicated":
                model = dist.DataParallel(model)
            else:
                model, *_ = dist.group_sharded_parallel(model, torch.optim.SGD([model.scale]), way)
            runs = []
            for _ in range(2):
                torch.manual_seed(0)
                masks, coins = [], []
                for sizes in ([1, 2, 3], [2, 1, 1], [1, 0, 1]):
                    masks.append(model(torch.ones(sizes[dist.get_rank()], 64)))
                    masks[-1].sum().backward()
                    coins.append(torch.rand(()))
                runs.append(([each.detach() for each in masks], coins))
            assert_close(*runs)
            return runs[0]

        masks, coins = zip(*ranks(3, "shm").run(on_each_rank), strict=True)
        assert all_differ([each for own in masks for each in own])
        assert coins[0] == coins[1] == coins[2]

    def test_a_model_without_any_leaves_the_generator_alone(self, ranks):
        def draw_after_training(way):
            Job(way).steps(2)
            return torch.rand(())

        expected = draw_after_training("alone")
        assert ranks(3, "shm").run(draw_after_training, "replicated") == [expected] * 3

    def test_a_thread_that_reads_ahead_changes_neither_masks_nor_batches(self, ranks):
        class Slow(Noisy):
            def forward(self, x):
                time.sleep(0.002)
                return super().forward(x)

        class Augmented(list):
            def __getitem__(self, index):
                time.sleep(0.002)
                return torch.rand(64)

        def run(reads_ahead):
            torch.manual_seed(0)
            model = dist.DataParallel(Slow())
            batches = iter(dist.shard_dataloader(DataLoader(Augmented(range(60)), 3)))
            with ThreadPoolExecutor(1) as thread:
                thread.submit(next, batches).result()
                rest = thread.submit(list, batches)
                wait([] if reads_ahead else [rest])
                masks = [model(torch.ones(64)).detach() for _ in range(15)]
            return masks, [each.tolist() for each in rest.result()]

        assert_close(ranks(3, "shm").run(run, True), ranks(3, "shm").run(run, False))

    @pytest.mark.parametrize("reentrant", [True, False])
    @pytest.mark.parametrize("around", ["a layer", "the wrapper"])
    def test_checkpointing_draws_the_same_again(self, ranks, around, reentrant):
        def on_each_rank():
            torch.manual_seed(0)
            model = dist.DataParallel(Noisy(reentrant if around == "a layer" else None))
            (x,) = dist.shard_dataloader(DataLoader(torch.ones(3, 64), 3))
            x.requires_grad_()
            y = model(x) if around == "a layer" else checkpoint(model, x, use_reentrant=reentrant)
            y.sum().backward()
            assert torch.equal(x.grad, y)
            return torch.tensor(y.tolist())

        assert all_differ(ranks(3, "shm").run(on_each_rank))

    def test_a_resume_is_exact(self, ranks, tmp_path):
        def on_each_rank():
            (job := Job("replicated", nn.Dropout())).steps(2)
            dist.save_state_dict({"model": job.model}, tmp_path / "saved")
            expected = job.model(torch.ones(9, 4))
            job = Job("replicated", nn.Dropout())
            dist.load_state_dict({"model": job.model}, tmp_path / "saved", random_state=True)
            assert torch.equal(job.model(torch.ones(9, 4)), expected)

        ranks(3, "shm").run(on_each_rank)

    def test_noise_for_a_share_is_the_ranks_own(self, ranks):
        def on_each_rank():
            torch.manual_seed(0)
            (x,) = dist.shard_dataloader(DataLoader(torch.ones(4, 64), 4))
            return np.asarray(torch.randn_like(x)), np.asarray(nn.Dropout()(x)), torch.rand(())

        noise, masks, coins = zip(*ranks(3, "shm").run(on_each_rank), strict=True)
        assert all_differ(noise)
        assert all_differ(masks)
        assert coins[0] == coins[1] == coins[2]

    @pytest.mark.thorough
    def test_compiled(self, ranks):
        def on_each_rank():
            torch.manual_seed(0)
            layers = nn.Sequential(nn.Linear(64, 64), nn.Dropout())
            model = torch.compile(dist.DataParallel(layers), backend="aot_eager")
            step = torch.compile(torch.optim.SGD(model.parameters(), 0.0).step, backend="eager")
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always", UserWarning)
                masks = [model(torch.ones(64)) for _ in range(2)]
                sum(masks).sum().backward()
                step()
            assert not [each.message for each in said if each.category is UserWarning]
            return [each.detach() for each in masks]

        assert all_differ([each for own in ranks(3, "shm").run(on_each_rank) for each in own])
