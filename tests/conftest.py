import compileall
from pathlib import Path

import pytest
import torch

import oarlock
from oarlock.comm import world
from oarlock.testing.ranks import _PRELOADED

# Each rank would take seconds to import these itself.
_PRELOADED += [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama")]
_PRELOADED += ["oarlock.planner.search.solver", "oarlock.fluid"]


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if quick := item.get_closest_marker("quick_with"):
            case = item.callspec.params
            if any(case[name] != value for name, value in quick.kwargs.items()):
                item.add_marker(pytest.mark.thorough)


@pytest.fixture(autouse=True, scope="session")
def cached_bytecode():
    """Where bytecode may not be written, every process that a test starts would compile oarlock."""
    compileall.compile_dir(Path(oarlock.__file__).parent, quiet=1)


@pytest.fixture(autouse=True, scope="session")
def own_cache_and_one_thread(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OARLOCK_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        for name in ("OARLOCK_SECRET", "OARLOCK_SECRET_FILE"):
            patch.delenv(name, raising=False)
        # Threads that spin while other tests hold the cores make a rank ten times slower.
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        yield


@pytest.fixture(params=["shm", "gloo"])
def backend(request):
    return request.param


@pytest.fixture
def no_gpus(monkeypatch):
    """Processes that the test starts see a machine without GPUs."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def hugging_face():
    """Makes a tiny "gpt2" or "llama", with tied embeddings, a frozen weight and no dropout."""

    def make(architecture):
        import transformers

        if architecture == "gpt2":
            no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
            sizes = {"n_embd": 12, "n_head": 2, "n_layer": 2, "n_positions": 8}
            config = transformers.GPT2Config(vocab_size=11, **sizes, **no_dropout)
        else:
            sizes = {"hidden_size": 24, "intermediate_size": 22, "num_hidden_layers": 1}
            heads = {"num_attention_heads": 12, "num_key_value_heads": 6}
            config = transformers.LlamaConfig(
                vocab_size=11, **sizes, **heads, tie_word_embeddings=True
            )
        model = transformers.AutoModelForCausalLM.from_config(config)
        list(model.parameters())[3].requires_grad_(False)
        return model

    return make


@pytest.fixture
def save_tiny_llama():
    """Saves a checkpoint to a folder, with a tokenizer that knows only bytes."""

    def save(folder):
        import transformers
        from tokenizers.pre_tokenizers import ByteLevel

        letters = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
        numbers = {letter: number for number, letter in enumerate(letters)}
        transformers.GPT2Tokenizer(numbers, [], pad_token=letters[0]).save_pretrained(folder)
        config = transformers.LlamaConfig(
            vocab_size=len(letters),
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=3,
            num_attention_heads=4,
            num_key_value_heads=2,
            tie_word_embeddings=True,
            bos_token_id=0,
            eos_token_id=0,
        )
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)

    return save


@pytest.fixture
def paddle_twin():
    """The model of tests/interop/paddle_side.py, in PyTorch."""
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            norm = nn.InstanceNorm1d(3, affine=True)
            self.image = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.PReLU(3), norm)
            self.square = nn.Linear(4, 4)
            self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
            self.lstm = nn.LSTM(4, 2, batch_first=True)

        def forward(self, x):
            x = self.square(self.image(x))
            return self.lstm(self.attention(x, x, x)[0])[0]

    return Model


@pytest.fixture(autouse=True)
def no_job_outlives_its_test():
    """`to_static` or a wrapper starts a job of one rank in this process, which others would see."""
    was_initialized = world.is_initialized()
    yield
    if world.is_initialized() and not was_initialized:
        world.destroy_process_group()
