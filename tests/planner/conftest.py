import json

import pytest

LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """This fixture makes a folder with a configuration, by default that of Llama 7B."""

    def make(name="llama", **sizes):
        (folder := tmp_path_factory.mktemp("model") / name).mkdir()
        config = {"model_type": "llama", "num_hidden_layers": 32, "vocab_size": 32000} | LLAMA_7B
        (folder / "config.json").write_text(json.dumps(config | sizes))
        return str(folder)

    return make
