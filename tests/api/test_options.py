from transformers import GenerationConfig

from torch_tpu_bridge.api.options import resolve


def options(saved, **given):
    config = GenerationConfig()
    vars(config).update(saved)
    return resolve(given, config, [10])[0]


def test_a_filter_turns_sampling_on_whatever_was_saved():
    assert options({"do_sample": False, "temperature": 0.0}, top_k=50).temperature == 1
    assert options({"temperature": 0.6}, top_k=50).temperature == 0.6
    assert options({}, top_k=50, temperature=0).temperature == 0


def test_saved_filters_do_not_stand_in_the_way_of_a_greedy_call():
    assert options({"top_p": 0.0}).top_p == 1


def test_a_saved_max_length_counts_the_prompt():
    assert [options({"max_length": length}).max_new_tokens for length in (25, 20, 4)] == [15, 256, 1]
    assert options({"max_length": 25}, max_new_tokens=40).max_new_tokens == 40
