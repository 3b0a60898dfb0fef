"""`generate()` of a small language model, whose forward is compiled, gives PyTorch's greedy tokens."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from torch.testing import assert_close  # noqa: E402
from torch_backend import compiled  # noqa: E402


# One program takes the prompt. A cache that grows needs another once its length is seen to vary.
@pytest.mark.parametrize(("cache", "freeze", "programs"), [("dynamic", True, 3), ("static", False, 2)])
def test_a_batch_with_left_padding(cache, freeze, programs, graphs):
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.5,
        pad_token_id=0,
        eos_token_id=None,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    prompts = torch.tensor([[0, 0, 5, 9, 3], [7, 11, 4, 30, 21]])
    settings = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}

    def generate():
        return model.generate(prompts, attention_mask=(prompts != 0).long(), cache_implementation=cache, **settings)

    expected = generate()
    model.forward = compiled(model.forward, freeze=freeze)
    found = generate()
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert len(graphs) == programs
