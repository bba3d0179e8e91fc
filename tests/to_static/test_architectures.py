"""Transformers' architectures train on two ranks with sharded weights as in one process."""

import warnings

import architectures
import pytest
import zoo
from torch.testing import assert_close

import oarlock.distributed as dist

#: Those that no program can stand for, with what their Python reads from a tensor.
EAGER = {
    "ibert": "whether its activations' range is still the initial one",
    "jetmoe": "how many tokens each expert gets",
    "led": "whether any token has global attention",
    "longformer": "whether any token has global attention",
}
SAMPLE = ["gemma3_text", "mixtral", "xlm", "longformer", "convnext"]
EAGER_SAMPLE = ["llama", "gpt2", "bert", "t5", "mixtral", "mamba", "resnet", "wav2vec2", "llava"]
#: The samples and the length of each step. What a model sets up on its first call has settled by
#: the third, and the last two run a program with symbolic sizes.
SIZES, SETTLED = [(4, 16), (4, 16), (4, 16), (5, 11), (6, 14)], 2


def in_one_process(name):
    """The batches, their losses, the first gradients and the last state. Or why it cannot train."""
    try:
        model = architectures.build(name)
        batches = [architectures.batch(name, *each) for each in SIZES]
        optimizer, losses, gradients = zoo.sgd(model), [], {}
        for batch in batches:
            optimizer.zero_grad()
            (loss := model(**batch).loss).backward()
            found = {k: x.grad.clone() for k, x in model.named_parameters() if x.grad is not None}
            gradients = gradients or found
            optimizer.step()
            losses.append(loss.detach())
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return batches, losses, gradients, model


def trains_alike(name, full_graph):
    """Whether each step was captured, or why the model does not train even in one process."""
    warnings.simplefilter("ignore")
    if isinstance(expected := in_one_process(name), str):
        return expected
    batches, losses, gradients, reference = expected
    model, captured = architectures.build(name), []
    settings = {"auto_mode": "full", "sharding": {"enable": True, "stage": 3}}
    strategy = dist.Strategy(settings | {"full_graph": full_graph})
    step = dist.to_static(model, None, lambda output: output.loss, zoo.sgd(model), strategy)
    for batch, loss in zip(batches, losses, strict=True):
        assert_close(step(**batch), loss, rtol=1e-4, atol=1e-5)
        if not captured:  # after a first step of SGD, momentum is the gradient
            state = step.state_dict("opt")
            found = {
                k: zoo.on_every_rank(state[f"optimizer.{k}.momentum_buffer"]) for k in gradients
            }
            assert_close(found, gradients, rtol=1e-3, atol=2e-5)
        captured.append(step.is_captured)
    assert zoo.is_sharded(step)
    zoo.assert_same_state(step, reference)
    return captured


def cases(names, sample):
    tier = {True: pytest.mark.thorough, False: pytest.mark.slow}
    return [pytest.param(name, marks=tier[name in sample]) for name in names]


@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", cases(architectures.names(), SAMPLE))
def test_by_default(ranks, name):
    captured = ranks(2, "shm", 360).run(trains_alike, name, None)[0]
    if isinstance(captured, str):
        assert name not in (*SAMPLE, *EAGER, *architectures.OTHERS), captured
        pytest.skip(f"Made tiny, it does not train in one process. {captured}")
    assert captured[SETTLED] == (name not in EAGER)


@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", cases(EAGER_SAMPLE, ["t5"]))
def test_eagerly(ranks, name):
    assert ranks(2, "shm", 360).run(trains_alike, name, False)[0] == [False] * len(SIZES)
