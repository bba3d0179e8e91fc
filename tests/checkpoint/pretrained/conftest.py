import pytest
import torch
from click.testing import CliRunner

from oarlock.cli import main

SIZES = {
    "vocab_size": 23,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
HEADS = {"num_key_value_heads": 1, "head_dim": 8}
VISION = {key: x for key, x in SIZES.items() if key != "vocab_size"}
#: With more than ten experts, their order by name is not their order by number.
CONFIGS = {
    "llama": SIZES | HEADS | {"tie_word_embeddings": True},
    "mixtral": SIZES | HEADS | {"num_local_experts": 11},
    "qwen3_moe": SIZES
    | HEADS
    | {"num_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 12},
    "gpt_neox": SIZES,
    "gemma3": {
        "text_config": SIZES | HEADS,
        "vision_config": VISION | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
}


@pytest.fixture
def saved(tmp_path):
    """Saves a tiny model with transformers, and returns its folder."""

    def save(architecture, **sizes):
        import transformers

        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(architecture, **CONFIGS[architecture] | sizes)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for each in model.parameters():  # or norms and biases would all be alike
            each.data += 0.05 * torch.randn_like(each)
        model.generation_config.max_new_tokens = 3
        model.save_pretrained(folder := tmp_path / architecture, max_shard_size="20KB")
        return folder

    return save


@pytest.fixture
def export():
    def run(*arguments):
        command = ["checkpoint", "export", *map(str, arguments)]
        return CliRunner().invoke(main, command, catch_exceptions=False)

    return run
