import pytest
import serving
import tiny


@pytest.mark.e2e
def test_a_profile_has_the_modules_names(tmp_path):
    tiny.save(tmp_path, "qwen3")
    config = {"profiler": "torch", "torch_profiler_dir": str(tmp_path / "traces"), "torch_profiler_with_stack": False}
    with serving.serve(tmp_path, **serving.QUICK, profiler_config=config) as llm:
        serving.generate(llm, [[1, 2]], serving.greedy(2))
        llm.start_profile("mine")
        serving.generate(llm, [[1, 2]], serving.greedy(2))
        llm.stop_profile()
    (trace,) = (tmp_path / "traces" / "mine").rglob("*.xplane.pb")
    for name in (
        b"model.layers.*.self_attn.qkv_proj/dot_general",
        b"model.layers.*.mlp.down_proj",
        b"model.embed_tokens",
    ):
        assert name in trace.read_bytes()
