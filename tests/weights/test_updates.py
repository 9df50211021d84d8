"""`sync_weights`, through both front doors."""

import copy

import jax.numpy as jnp
import peft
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


@pytest.mark.parametrize(("family", "impl"), [("qwen3_moe", "vllm"), ("llama", "flax_nnx")])
def test_the_notebook_model_takes_new_weights_or_none(family, impl, tmp_path):
    module = tiny.save(tmp_path, family, **tiny.FAMILIES[family] | {"tie_word_embeddings": True, "head_dim": 16})
    model = ttb.load(tmp_path, tensor_parallel=3, impl=impl)
    exercise(model.sync_weights, lambda: tiny.assert_matches(model, module, (9,), 2), module)


@pytest.mark.parametrize(("family", "impl"), [("qwen3", "vllm"), ("qwen3_moe", "vllm"), ("qwen3", "transformers")])
@pytest.mark.e2e
def test_the_worker_takes_new_weights_and_forgets_its_prefixes(family, impl, tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_IMPL_TYPE", impl)
    module = tiny.save(tmp_path, family, **tiny.FAMILIES[family] | {"tie_word_embeddings": True, "head_dim": 16})
    batch = tiny.prompts(37)
    with serving.serve(tmp_path, **serving.QUICK, tensor_parallel_size=3, enable_prefix_caching=True) as llm:
        assert type(serving.runner(llm).step.model.module).__module__.startswith(impl)

        def check():
            tiny.assert_greedy(module, batch, serving.completions(serving.generate(llm, batch, serving.greedy(2))), 2)

        exercise(lambda *args: llm.collective_rpc("sync_weights", args=args), check, module)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny.save(folder := tmp_path_factory.mktemp("llama"), num_hidden_layers=3)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return ttb.load(folder, tensor_parallel=1, max_num_batched_tokens=16)


def variant(**changes):
    return tiny.make_module(**{"num_hidden_layers": 3} | changes)


def cut(change):
    change((module := variant()).model.layers)
    return module


OTHER_MODELS = {
    "num_hidden_layers is 2, not 3": lambda: variant(num_hidden_layers=2),
    "has 2 layers": lambda: cut(lambda layers: layers.pop(1)),
    "has 0 layers": lambda: cut(lambda layers: layers.__delitem__(slice(None))),
    "lack model.layers.1.mlp": lambda: cut(lambda layers: setattr(layers[1], "mlp", torch.nn.Identity())),
    "rope_parameters.*500": lambda: variant(rope_parameters={"rope_type": "default", "rope_theta": 500.0}),
    "rope_parameters.*linear": lambda: variant(rope_parameters={"rope_type": "linear", "factor": 2.0}),
    "rms_norm_eps": lambda: torch.nn.ModuleDict({"policy": variant(rms_norm_eps=0.1)}),
    "hidden_act": lambda: peft.get_peft_model(variant(hidden_act="gelu"), peft.LoraConfig()),
    "num_attention_heads": lambda: variant(num_attention_heads=8, num_key_value_heads=4, head_dim=8),
    "model_type is .granite": lambda: tiny.make_module("granite", num_hidden_layers=3),
    "adds more than weights": lambda: peft.get_peft_model(
        variant(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
}


@pytest.mark.parametrize("message", OTHER_MODELS)
def test_refuses_a_module_that_computes_otherwise(model, message):
    before = model.score([3, 4, 5])
    with pytest.raises(ttb.InputError, match=message):
        model.sync_weights(OTHER_MODELS[message]())
    assert model.score([3, 4, 5]) == before


def test_takes_a_module_that_differs_only_in_what_training_sets(model):
    module = variant(use_cache=False, pad_token_id=2, attention_dropout=0.1, max_position_embeddings=64, run="first")
    module = tiny.sharpened(module).bfloat16()
    module.config.name_or_path = "elsewhere"
    module.set_attn_implementation("sdpa")
    model.sync_weights(module)
    same = variant()
    same.load_state_dict(module.state_dict())
    tiny.assert_matches(model, same, (9,), 2)


def test_takes_parts_of_a_module_through_a_mapping(model):
    module = variant()
    policy = torch.nn.ModuleDict({"lm": module, "value": torch.nn.Sequential(torch.nn.Linear(48, 1))})
    model.sync_weights(policy, lambda name: name.removeprefix("lm.") if name.startswith("lm.") else None)
    layer = tiny.sharpened(module.model.layers[1])
    model.sync_weights(layer, lambda name: f"model.layers.1.{name}")
    tiny.assert_matches(model, module, (9,), 2)


ADAPTERS = {
    "lora": peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"]),
    "dora": peft.LoraConfig(target_modules="all-linear", use_dora=True, trainable_token_indices=[5, 6]),
    "ia3": peft.IA3Config(),
}


def adapted(folder, kind):
    module = peft.get_peft_model(tiny.eager(folder), copy.deepcopy(ADAPTERS[kind])).eval()
    for parameter in filter(lambda x: x.requires_grad, module.parameters()):
        parameter.data += torch.randn_like(parameter) * 0.1
    return module


@pytest.mark.parametrize("kind", ADAPTERS)
def test_merges_a_peft_model_and_leaves_it_as_it_was(model, folder, kind):
    module = adapted(folder, kind)
    before = copy.deepcopy(module.state_dict())
    model.sync_weights(module)
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    tiny.assert_matches(model, module, (9,), 2)
    with module.disable_adapter():
        model.sync_weights(module)
    tiny.assert_matches(model, tiny.eager(folder), (9,), 2)


def test_takes_a_peft_model_in_each_of_its_forms(model, folder):
    def merged_in_place(module):
        module.merge_adapter()
        return module

    for form in peft.PeftModel.get_base_model, merged_in_place, lambda module: module.merge_and_unload():
        module = adapted(folder, "lora")
        model.sync_weights(form(copy.deepcopy(module)))
        tiny.assert_matches(model, module, (9,), 2)


def test_the_advice_for_an_adapter_on_a_tied_head_works(tmp_path):
    tiny.save(tmp_path, tie_word_embeddings=True)
    module = tiny.save_adapter(tmp_path, adapter := tmp_path / "adapter", ["q_proj", "lm_head"])
    options = {"tensor_parallel": 1, "max_num_batched_tokens": 16}
    with pytest.raises(ttb.InputError, match="with adapter="):
        ttb.load(tmp_path, **options).sync_weights(module)
    model = ttb.load(tmp_path, adapter=adapter, **options)
    model.sync_weights(tiny.sharpened(module))
    tiny.assert_matches(model, module, (9,), 1)
