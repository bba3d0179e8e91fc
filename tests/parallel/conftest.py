import pytest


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
