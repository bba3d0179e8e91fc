import loops
import pytest
from loops import STRATEGIES, check, compare, is_captured
from torch.distributed.tensor import DTensor

UNPIPELINED = [each for each in STRATEGIES if each != "pipeline"]


def is_sharded(model):
    return any(isinstance(each, DTensor) for each in model.parameters())


@pytest.mark.quick_with(size=3, strategy="zero3")
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_model_with_its_own_loss_trains_as_in_one_process(ranks, size, strategy):
    def run():
        model, _ = compare(loops.fine_tuning, strategy)
        assert is_captured(model) == (strategy != "eager")
        assert is_sharded(model) or strategy not in ("zero3", "eager", "pipeline")

    ranks(size).run(run)


@pytest.mark.quick_with(strategy="zero3")
@pytest.mark.parametrize("strategy", UNPIPELINED)
@pytest.mark.parametrize("loop", ["classification", "diffusion", "adversarial_training"])
def test_a_loss_outside_the_model_is_one_process_s(ranks, loop, strategy):
    def run():
        model, *_ = compare(getattr(loops, loop), strategy)
        assert loop == "classification" or is_captured(model) == (strategy != "eager")

    ranks(3).run(run)


@pytest.mark.thorough
@pytest.mark.parametrize(("size", "strategy"), [(3, "zero3"), (2, "searched"), (3, "eager")])
@pytest.mark.parametrize("loop", ["preference_tuning", "sampling_then_training"])
def test_a_language_model_trains_on_its_logits(ranks, loop, size, strategy):
    ranks(size).run(lambda: check(getattr(loops, loop), strategy))


@pytest.mark.quick_with(strategy="zero3")
@pytest.mark.parametrize("strategy", ["default", "zero3"])
def test_what_a_hook_has_kept_can_be_differentiated(ranks, strategy):
    ranks(3).run(lambda: check(loops.distillation, strategy))


@pytest.mark.quick_with(strategy="zero3")
@pytest.mark.parametrize("strategy", ["default", "zero3", "eager"])
def test_a_gradient_penalty_takes_a_second_derivative(ranks, strategy):
    ranks(3).run(lambda: check(loops.adversarial_training, strategy, penalty=True))
