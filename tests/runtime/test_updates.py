"""`sync_weights`, through both front doors."""

import jax.numpy as jnp
import pytest
import serving
import tiny
import torch

import torch_tpu_bridge as ttb

NORM, Q = "model.norm.weight", "model.layers.1.self_attn.q_proj.weight"


def exercise(sync, check, module):
    """`check` holds the model to `module`, which is trained here."""
    check()
    with tiny.counted() as events:
        sync(tiny.sharpened(module))
        check()
        good = {NORM: torch.zeros(48)}
        for bad, message in [
            ({"model.nothing.weight": torch.zeros(3)}, "nothing"),
            ({Q: torch.zeros(65, 48)}, "q_proj"),
            ({Q: torch.zeros(63, 48)}, "q_proj"),
            ({Q: torch.full((64, 48), torch.nan)}, "NaN"),
            ({Q: torch.zeros(64, 48, dtype=torch.int8)}, "unscaled"),
            ({Q: "text"}, "must be a tensor"),
            ({"model.embed_tokens.weight": torch.zeros(203, 48), "lm_head.weight": torch.ones(203, 48)}, "tied"),
        ]:
            with pytest.raises(ValueError, match=message):
                sync(good | bad)
        check()
    kernel = jnp.asarray(module.get_parameter(Q).data.mul_(-2).numpy().T)
    with tiny.counted() as more:
        sync({"policy": {("q", "kernel"): kernel, "value": kernel}}, {"policy.q.kernel": Q, "policy.value": None})
        check()
    assert not (events + more)["backend_compile"]


@pytest.mark.parametrize(("family", "impl"), [("qwen3_moe", "vllm"), tiny.slow("llama", "flax_nnx")])
def test_the_notebook_model_takes_new_weights_or_none(family, impl, tmp_path):
    module = tiny.save(tmp_path, family, **tiny.FAMILIES[family] | {"tie_word_embeddings": True, "head_dim": 16})
    model = ttb.load(tmp_path, tensor_parallel=3, impl=impl)
    exercise(model.sync_weights, lambda: tiny.assert_matches(model, module, (9,), 2), module)


@pytest.mark.parametrize(
    ("family", "impl"), [("qwen3", "vllm"), tiny.slow("qwen3_moe", "vllm"), tiny.slow("qwen3", "transformers")]
)
@pytest.mark.whole
def test_the_worker_takes_new_weights_and_forgets_its_prefixes(family, impl, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_IMPL_TYPE", impl)
    module = tiny.save(tmp_path, family, **tiny.FAMILIES[family] | {"tie_word_embeddings": True, "head_dim": 16})
    batch = tiny.prompts(37)
    with serving.serve(tmp_path, **serving.QUICK, tensor_parallel_size=3, enable_prefix_caching=True) as llm:
        assert type(serving.runner(llm).step.model.module).__module__.startswith(impl)

        def check():
            tiny.assert_greedy(module, batch, serving.completions(serving.generate(llm, batch, serving.greedy(2))), 2)

        exercise(lambda *args: llm.collective_rpc("sync_weights", args=args), check, module)
