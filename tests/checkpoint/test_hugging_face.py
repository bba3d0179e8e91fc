"""`save_pretrained` folders load, and the `oarlock checkpoint` commands write them."""

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner

import oarlock
import oarlock.distributed as dist
from oarlock.cli import main


def command(*arguments):
    return CliRunner().invoke(main, ["checkpoint", *map(str, arguments)], catch_exceptions=False)


def sharded(model):
    optimizer = torch.optim.AdamW(model.parameters())
    return dist.group_sharded_parallel(model, optimizer, "p_g_os", segment_size=0)[:2]


@pytest.mark.parametrize(("headless", "shard_size"), [(False, "4KB"), (True, "1GB")])
def test_a_pretrained_folder_loads_into_shards(ranks, hugging_face, tmp_path, headless, shard_size):
    def on_each_rank():
        model, _ = sharded(hugging_face("gpt2"))
        dist.load_state_dict({"model": model}, tmp_path)
        return model.get_all_parameters()

    original = hugging_face("gpt2")
    saved = original.base_model if headless else original
    saved.save_pretrained(tmp_path, max_shard_size=shard_size)
    for loaded in ranks(3, "shm").run(on_each_rank):
        torch.testing.assert_close(loaded, list(original.parameters()), rtol=0, atol=0)

    file = max(tmp_path.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(oarlock.CheckpointError, match=file.name):
        dist.load_state_dict(original.state_dict(), tmp_path)


def edited_folder(model, folder, edit):
    model.save_pretrained(folder)
    file = folder / "model.safetensors"
    safetensors.torch.save_file(edit(safetensors.torch.load(file.read_bytes())), file)


@pytest.mark.parametrize(
    ("name", "is_harmless"),
    [
        ("score.weight", True),
        ("lm_head.second_head.weight", True),
        ("model.pooler.dense.weight", True),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", True),
        ("model.layers.0.self_attn.masked_bias", True),
        ("model.layers.9.mlp.up_proj.weight", False),
        ("model.layers.0.self_attn.q_proj.bias", False),
        ("model.layers.0.mlp.up_proj.weight_scale", False),
    ],
)
def test_a_tensor_that_the_model_lacks(hugging_face, tmp_path, name, is_harmless):
    model = hugging_face("llama")
    edited_folder(model, tmp_path, lambda tensors: tensors | {name: torch.ones(2)})
    for state in (model, {"model": model}, {"net": model.base_model}):
        if is_harmless:
            dist.load_state_dict(state, tmp_path)
        else:
            with pytest.raises(oarlock.CheckpointError, match=f"no place for {name}"):
                dist.load_state_dict(state, tmp_path)
            dist.load_state_dict(state, tmp_path, strict=False)


def test_strict_false_skips_a_new_head_but_not_weights_under_other_names(hugging_face, tmp_path):
    model = hugging_face("llama")
    model.save_pretrained(tmp_path)
    with pytest.raises(oarlock.CheckpointError, match="under other names"):
        dist.load_state_dict(torch.nn.Sequential(model), tmp_path, strict=False)
    model.score = torch.nn.Linear(2, 2)
    with pytest.warns(UserWarning, match=r"lacks score\.weight, score\.bias:"):
        dist.load_state_dict(model, tmp_path, strict=False)

    def with_old_names(tensors):
        return {key.replace("norm.weight", "norm.gamma"): each for key, each in tensors.items()}

    edited_folder(model, tmp_path, with_old_names)
    with pytest.raises(oarlock.CheckpointError, match=r"layernorm\.weight.*under other names"):
        dist.load_state_dict(model, tmp_path, strict=False)


def test_export_refuses_weights_that_differed_between_ranks(ranks, tmp_path):
    def save():
        dist.save_state_dict({"model": {"expert": torch.full([2], dist.get_rank())}}, tmp_path)

    ranks(2, "shm").run(save)
    assert "model.expert differed" in command("export", tmp_path, tmp_path / "out").output


def test_a_named_file_is_read_whatever_the_index_beside_it_says(tmp_path):
    safetensors.torch.save_file({"w": torch.tensor(1.0)}, tmp_path / "shard.safetensors")
    safetensors.torch.save_file({"w": torch.tensor(2.0)}, tmp_path / "ema.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"w": "shard.safetensors"}}')
    for path, expected in [(tmp_path, 1), (tmp_path / "ema.safetensors", 2)]:
        dist.load_state_dict(state := {"w": torch.zeros(())}, path)
        assert state["w"] == expected
    index.write_text('{"weight_map": {"w": null}}')
    assert "to hold w" in command("show", tmp_path).output


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_an_export_is_what_from_pretrained_loads(ranks, hugging_face, tmp_path, architecture):
    from transformers import AutoModelForCausalLM

    def on_each_rank():
        model, optimizer = sharded(hugging_face(architecture))
        dist.Checkpointer(tmp_path / "run", net=model, optimizer=optimizer).save(3)
        return model.get_all_parameters()

    expected = ranks(2, "shm").run(on_each_rank)[0]
    config = hugging_face(architecture).config
    config.dtype = "bfloat16"
    config.save_pretrained(tmp_path / "base")
    export = ("export", tmp_path / "run", tmp_path / "out", "--config", tmp_path / "base")
    assert command(*export, "--dtype", "float16").exit_code == 0
    assert "--overwrite" in command(*export).output
    assert command(*export, "--max_shard_size", "4KB", "--overwrite").exit_code == 0
    assert not (tmp_path / "out" / "model.safetensors").exists()

    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(list(model.parameters()), expected, rtol=0, atol=0)
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_export_brings_the_tokenizer_unless_the_folder_has_one(tmp_path):
    dist.save_state_dict({"model": {"w": torch.ones(1)}}, tmp_path / "run")
    (base := tmp_path / "base").mkdir()
    for name in ("config.json", "generation_config.json", "tokenizer.json", "modeling.py"):
        (base / name).write_text("{}")

    def exported(output, config):
        assert command("export", tmp_path / "run", output, "--config", config).exit_code == 0
        return {each.stem for each in output.iterdir()} - {"config", "model"}

    assert exported(tmp_path / "new", base) == {"generation_config", "tokenizer"}
    assert exported(tmp_path / "bare", base / "config.json") == set()
    (own := tmp_path / "own").mkdir()
    (own / "vocab.txt").touch()
    assert exported(own, base) == {"generation_config", "vocab"}


def test_a_models_name_in_place_of_a_folder_is_explained():
    with pytest.raises(FileNotFoundError, match=r'snapshot_download\("someone/model"\)'):
        dist.load_state_dict({}, "someone/model")


def test_export_does_not_guess_between_models(tmp_path):
    state = {"model": {"w": torch.ones(1)}, "loss": torch.nn.MSELoss()}
    dist.save_state_dict(state, tmp_path)
    assert "Wrote 1 tensors" in command("export", tmp_path, tmp_path / "out").output
    dist.save_state_dict(state | {"teacher": torch.nn.Linear(1, 1)}, tmp_path)
    assert "models model, teacher." in command("export", tmp_path, tmp_path / "other").output


def test_show_and_verify(tmp_path):
    tied = torch.ones(256, dtype=torch.bfloat16)
    dist.save_state_dict({"a": tied, "b": tied, "\x1b[2J": "[red]text"}, tmp_path)
    assert command("show", tmp_path).output.splitlines() == [
        f"{tmp_path}: an oarlock checkpoint, saved by rank 0. 1 tensor(s) of 512 B in 1 file(s).",
        "",
        "a          bfloat16[256]",
        "b          bfloat16[256], tied to a",
        "'\\x1b[2J'  '[red]text'",
    ]
    assert "Every checksum matches" in command("verify", tmp_path).output

    (file,) = tmp_path.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    for arguments in (["verify", tmp_path], ["export", tmp_path, tmp_path / "out"]):
        failed = command(*arguments)
        assert failed.exit_code == 1
        assert f"{file} is damaged" in failed.output
    assert not list(tmp_path.glob("out/*"))
    assert "There is no" in command("show", tmp_path / "nothing").output
