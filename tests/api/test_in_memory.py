"""`load` of a model that is in memory, and of replicas."""

import copy

import jax
import peft
import pytest
import tiny
import torch
from torch.nn.utils import prune
from transformers import AutoModel

import torch_tpu_bridge as ttb

SMALL = {"tensor_parallel": 1, "max_num_batched_tokens": 16, "max_model_len": 64}


def edited(family):
    """A model that no config describes, with an adapter on a head that was tied."""
    module = tiny.make_module(family, num_hidden_layers=3, tie_word_embeddings=True)
    module.resize_token_embeddings(tiny.VOCAB + 9, mean_resizing=False)
    del module.model.layers[1]
    prune.l1_unstructured(module.model.layers[0].mlp.down_proj, "weight", 0.5)
    mlp = module.model.layers[1].mlp
    mlp.gate_proj, mlp.up_proj, mlp.down_proj = (
        torch.nn.Linear(48, 10),
        torch.nn.Linear(48, 10),
        torch.nn.Linear(10, 48),
    )
    config = peft.LoraConfig(
        target_modules=["q_proj", "down_proj", "lm_head"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    with pytest.warns(UserWarning, match="tie"):
        return peft.get_peft_model(module, config).eval()


def test_a_pruned_resized_and_adapted_model_runs_as_it_is_and_is_left_alone():
    module = edited("llama")
    state, text = copy.deepcopy(module.state_dict()), repr(module)
    model = ttb.load(module, **SMALL | {"tensor_parallel": 2})
    assert model.route == "paged"
    tiny.assert_matches(model, module)
    assert (repr(module), module.config._attn_implementation) == (text, "eager")
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)

    before = model.score(tiny.prompts(5))
    module.base_model.model.model.norm.weight.data.zero_()
    assert model.score(tiny.prompts(5)) == before
    with pytest.raises(ttb.InputError, match="Give load a tokenizer"):
        model.generate("Hello")
    model.sync_weights(tiny.sharpened(module))
    tiny.assert_matches(model, module)


@pytest.mark.e2e
@pytest.mark.parametrize("family", ["bloom", "falcon", "mixtral", "gpt2"])
def test_a_model_with_pytorchs_own_attention_and_in_training_mode_runs_on_its_route(family, tmp_path):
    module = tiny.save(tmp_path, family, **{"alibi": False} if family == "falcon" else {})
    usual = type(module).from_pretrained(tmp_path).train()
    model = ttb.load(usual, **SMALL)
    assert model.route == ttb.is_backend_compatible(tmp_path).route
    tiny.assert_matches(model, module, lengths=[1, 19], count=2)
    assert usual.training


@pytest.mark.e2e
def test_a_model_in_memory_is_cast_and_takes_new_weights():
    module = tiny.make_module()
    model = ttb.load(module, dtype="bfloat16", **SMALL)
    assert model._engine.params["model.rotary_emb.inv_freq"].dtype == "float32"
    model.sync_weights(tiny.sharpened(module))
    (prompt,) = tiny.prompts(9)
    expected = tiny.eager_logprobs(module, prompt)[range(8), prompt[1:]]
    assert model.score(prompt)[0] == pytest.approx(expected.tolist(), abs=0.3)


@pytest.mark.e2e
def test_a_hook_is_traced_with_a_warning_and_never_recalled_from_the_cache():
    class Scale:
        def __init__(self):
            self.by = torch.tensor(0.5)

        def __call__(self, layer, args, output):
            return output * self.by

    module, hook = tiny.make_module(), Scale()
    module.model.norm.register_forward_hook(hook)
    for hook.by in torch.tensor([0.5, -2.0]):
        with pytest.warns(UserWarning, match="run only while it is traced"):
            tiny.assert_matches(ttb.load(module, **SMALL), module, lengths=[9], count=1)


def test_what_cannot_be_loaded_from_memory_is_refused_by_name():
    module = tiny.make_module()
    soft_prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    hooked = peft.get_peft_model(copy.deepcopy(module), peft.LoraConfig(target_modules=["q_proj"]))
    hooked.base_model.model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(ttb.UnsupportedError, match=r"hooks within .*q_proj would be lost"):
        ttb.load(hooked)
    cases = [
        (torch.nn.Linear(2, 2), {}, "ttb.compile takes any module"),
        (AutoModel.from_config(module.config), {}, "not a causal language model"),
        (copy.deepcopy(module).to("meta"), {}, "meta device"),
        (peft.get_peft_model(copy.deepcopy(module), soft_prompt), {}, "adds more than weights"),
        (module, {"revision": "main"}, "revision is for a checkpoint"),
        (module, {"tokenizer": 3}, "tokenizer must be"),
        (module, {"data_parallel": 0}, "data_parallel is 0"),
        (module, {"data_parallel": 3, "tensor_parallel": 4}, "in each of 3 replicas"),
    ]
    for given, options, message in cases:
        with pytest.raises(ttb.InputError, match=message):
            ttb.load(given, **options)


def test_replicas_have_devices_of_their_own_share_out_a_batch_and_all_take_new_weights():
    module = tiny.make_module()
    model = ttb.load(module, data_parallel=2, **SMALL)
    engines = model._replicas.engines
    homes = [{device for x in jax.tree.leaves(each.params) for device in x.devices()} for each in engines]
    assert homes == [{jax.devices()[0]}, {jax.devices()[1]}]
    tiny.assert_matches(model, module, lengths=[9, 4, 5])
    assert all(engine.step.program.executables for engine in engines)
    model.sync_weights(tiny.sharpened(module))
    tiny.assert_matches(model, module, lengths=[9, 4, 5])
    model.close()
    assert not any(engine.params for engine in engines)
