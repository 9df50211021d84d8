"""A tensor that lives on the devices, against an ordinary one, and the cache of `generate` that is made of them."""

import copy
import io
import pickle
import weakref
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from residency import traffic
from torch.testing import assert_close

import torch_tpu_bridge as ttb
from torch_tpu_bridge.runtime.device_tensor import DeviceTensor, DeviceValue

e2e = partial(pytest.param, marks=pytest.mark.e2e)
VALUES = torch.arange(6.0).view(2, 3)


def on_devices():
    padded = np.pad(VALUES.numpy(), [(0, 2), (0, 1)], constant_values=np.nan)
    return DeviceTensor(DeviceValue(jnp.asarray(padded)), VALUES.shape, VALUES.dtype)


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def written_through_a_view(x):
    x[:, :1].zero_()
    return x + 0


def written_through_numpy(x):
    x.numpy()[0] = 9
    return x + 0


def reshaped_in_place(x):
    x.unsqueeze_(0)
    return x.shape, x.ndim, x.sum(1)


def differentiated(x):
    x.requires_grad_().square().sum().backward()
    return x.grad


def first_read_for_inference(x):
    with torch.inference_mode():
        x.sum()
    return x.add_(1).clone()


def without_torch_function(x):
    with torch._C.DisableTorchFunction():
        x.mul_(2)
    return x.tolist()


USES = {
    "arithmetic": lambda x: x @ x.T + 1,
    "in a list": lambda x: torch.cat([x, x]),
    "as a keyword": lambda x: torch.add(VALUES, other=x),
    "out": lambda x: (torch.neg(VALUES, out=x), x.sum()),
    "tolist": lambda x: x.tolist(),
    "np.asarray": np.asarray,
    "torch.tensor": lambda x: torch.as_tensor(x, dtype=torch.float64),
    "dlpack": torch.from_dlpack,
    "repr": lambda x: repr(x) == repr(VALUES),
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "torch.save": saved_and_loaded,
    "safetensors": lambda x: safetensors.torch.load(safetensors.torch.save({"x": x})),
    "parameter": lambda x: torch.nn.Parameter(x).data,
    "rows": lambda x: x.index_select(0, torch.tensor([1, 1, 0])).index_select(0, torch.tensor([2, 0])) + 0,
    "columns": lambda x: x.index_select(1, torch.tensor([2])),
    "view": written_through_a_view,
    "numpy": written_through_numpy,
    "in place": reshaped_in_place,
    "autograd": differentiated,
    "inference mode": first_read_for_inference,
    "no torch function": without_torch_function,
}


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("use", USES)
def test_it_behaves_as_an_ordinary_tensor(use, is_held):
    """PyTorch cannot swap a tensor that has a weak reference."""
    x = on_devices()
    reference = weakref.ref(x) if is_held else None
    if reference and use == "parameter":
        with pytest.raises(RuntimeError, match="Creating a Parameter"):
            USES[use](x)
    else:
        assert_close(USES[use](x), USES[use](VALUES.clone()))


def test_only_a_use_of_its_values_fetches_them_and_makes_it_ordinary():
    x = on_devices()
    x.note = "kept"
    with traffic() as seen:
        rows = x.index_select(0, torch.tensor([1, 0, 0]))
        assert (rows.shape, len(x), x.numel(), x.dtype, x.device.type) == ((3, 3), 2, 6, torch.float32, "cpu")
        assert not seen.fetched
        assert x.sum() == x.sum() == 15
    assert len(seen.fetched) == 1
    assert (type(x), vars(x)) == (torch.Tensor, {"note": "kept"})


def test_a_row_of_the_padding_cannot_be_selected():
    with pytest.raises(IndexError):
        on_devices().index_select(0, torch.tensor([2]))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": tiny.VOCAB}
    torch.manual_seed(0)
    return tiny.sharpened(transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)))


def contents(cache):
    parts = [getattr(cache, name) for name in ("self_attention_cache", "cross_attention_cache") if hasattr(cache, name)]
    return [(layer.keys, layer.values) for part in parts or [cache] for layer in part.layers]


def hooked():
    module = tiny.make_module(num_hidden_layers=1)
    module.model.layers[0].register_forward_hook(lambda _, args, out: out * 1.5)
    return module


GENERATIONS = {
    "a hook": (hooked, {}),
    "beams": (lambda: tiny.make_module(num_hidden_layers=1), {"num_beams": 3}),
    "encoder-decoder": (t5, {"num_beams": 2, "decoder_start_token_id": 0}),
    "static": (lambda: tiny.make_module(num_hidden_layers=1), {"num_beams": 2, "cache_implementation": "static"}),
}


@pytest.mark.parametrize("case", ["beams", *(e2e(case) for case in ("encoder-decoder", "static", "a hook"))])
def test_the_cache_of_generate_stays_on_the_devices_and_reads_as_eagers(case):
    """Only a cache has four axes here."""
    make, options = GENERATIONS[case]
    module, ids = make(), torch.tensor(tiny.prompts(5, 5))
    options = options | {"attention_mask": torch.ones_like(ids), "return_dict_in_generate": True, "max_new_tokens": 24}
    compiled = ttb.compile(module, tensor_parallel=2, compile_cache=False)
    with traffic() as seen, tiny.counted() as events:
        got = compiled.generate(ids, **options)
    want = module.generate(ids, **options)
    assert not [shape for shape in seen.fetched + seen.sent if len(shape) == 4 and shape[1] > 1]
    assert len(seen.fetched) >= 24
    assert events["backend_compile"] < 24  # fewer than its tokens
    assert_close(got.sequences, want.sequences)
    assert_close(contents(got.cache), contents(want.cache), atol=1e-4, rtol=1e-4)


def test_a_cache_can_be_copied_cropped_and_edited_between_calls():
    module, ids = tiny.make_module(num_hidden_layers=1), torch.tensor(tiny.prompts(6, 6))

    @torch.no_grad()
    def session(model):
        cache = model(ids).cache
        cache.reorder_cache(torch.tensor([1, 0]))
        other = copy.deepcopy(cache)
        model(ids[:, :1], cache=cache)
        cache.crop(-1)
        cache.layers[0].values[0, :, :2].zero_()
        return [(model(ids[:, 1:2], cache=each).logits, contents(each)) for each in (cache, other)]

    assert_close(session(ttb.compile(module)), session(module), atol=1e-4, rtol=1e-4)


def test_a_write_to_a_cache_reaches_the_views_that_were_taken_of_it():
    class Doubling(torch.nn.Module):
        def forward(self, cache):
            cache.layers[0].keys.mul_(2)
            cache.layers[0].values.mul_(2)

    cache = transformers.DynamicCache()
    cache.update(*torch.ones(2, 1, 1, 2, 2), 0)
    keys, values = contents(cache)[0]
    alias = keys.numpy()
    compiled = ttb.compile(Doubling())
    compiled(cache)
    with traffic() as seen:
        compiled(cache)
    assert len(seen.fetched) == 1
    assert (alias == 4).all()
    assert (values == 4).all()
