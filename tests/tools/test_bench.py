import getpass
import os
import re
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from functools import partial

import faulty_bench
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
import tiny
from jax._src import tpu_info
from jax.sharding import NamedSharding, PartitionSpec

import torch_tpu_bridge as ttb
from torch_tpu_bridge.chips import CHIPS
from torch_tpu_bridge.kernels.attention.paged import AttentionConfig
from torch_tpu_bridge.parallel.mesh import make_mesh
from torch_tpu_bridge.tools.bench import kernels, models, speeds, suite
from torch_tpu_bridge.tools.bench.records import BenchSettings, Hardware, Status
from torch_tpu_bridge.tools.bench.redaction import private_words, redact
from torch_tpu_bridge.tools.bench.run import run
from torch_tpu_bridge.tools.slices import Slice

CPU = Hardware("cpu", "cpu", 2, 1, None)
TPU = Hardware("tpu", "TPU v6 lite", 4, 1, 2**35)
ENVIRONMENT = {
    "HF_TOKEN": "opensesame",
    "TPU_WORKER_HOSTNAMES": "alpha-0,alpha-1",
    "UNLISTED": "unlisted value",
    "XLA_FLAGS": "--xla_dump_to=/home/ada/dumps",
}
# The command, and then a proof that its own process never imported JAX.
COMMAND = """
import sys
from torch_tpu_bridge.cli import main
try:
    main()
finally:
    assert "jax" not in sys.modules
"""


@pytest.fixture
def settings(tmp_path):
    return BenchSettings(tmp_path, ENVIRONMENT)


def rows(report):
    """Each check's result and detail."""
    return {
        name: (status, detail) for name, status, detail in re.findall(r"(?m)^\| (.*) \| (.*) \| (.*) \|$", report)[1:]
    }


def scripted(settings, *names, timeout=600):
    path = settings.scratch / "report.md"
    status = run(partial(faulty_bench.Scripted, settings, names), settings, (), timeout, path)
    started = [int(pid) for pid in (settings.scratch / "pids").read_text().split()]
    assert not [pid for pid in started if is_running(pid)]
    return status, path.read_text()


def is_running(pid):
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and bool(psutil.wait_procs([process], 5)[1])
    except psutil.NoSuchProcess:
        return False


def bench(folder, *args):
    done = subprocess.run([sys.executable, "-c", COMMAND, "bench", *args], cwd=folder, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done


def test_a_wrong_kernel_and_one_that_kills_the_process_are_reported_and_the_rest_run(settings):
    path = settings.scratch / "report.md"
    only = [f"new, {name}, float32" for name in ("wrong", "fatal", "right")]
    assert run(partial(faulty_bench.with_bad_kernels, settings), settings, only, 600, path) == 1
    assert [status for status, _ in rows(path.read_text()).values()] == ["FAILED", "CRASHED", "agrees off a TPU"]
    assert "passed" not in path.read_text()


def test_one_process_serves_until_a_check_raises_exits_or_hangs(settings, capsys):
    status, report = scripted(settings, "a", "b", "raises", "exits", "hangs", "c", "fresh", timeout=5)
    found = rows(report)
    assert status == 1
    assert found["raises"] == ("CRASHED", "ValueError: no entry for REDACTED")
    assert found["exits"] == ("CRASHED", "the process exited with status 3")
    assert found["hangs"][0] == "TIMED OUT"
    assert {found[name][0] for name in ("a", "b", "c", "fresh")} == {"passed"}
    assert found["a"] == found["b"] != found["c"] != found["fresh"]
    assert "core halted on" in report
    assert re.search(r"<summary>hangs</summary>.* in wait\n", report, re.S)
    assert re.search(rf"4 x TPU v6 lite.*\| jax \| {jax.__version__} .*--xla_dump_to=", report, re.S)
    assert not re.search("opensesame|alpha|(?i:unlisted)|/ada", report + capsys.readouterr().out)


def test_ctrl_c_leaves_a_report_and_no_process(settings, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))
    status, report = scripted(settings, "a", "interrupted", "b")
    assert (status, "Interrupted." in report) == (130, True)
    assert [status for status, _ in rows(report).values()] == ["passed", "not run", "not run"]


def test_a_tpu_that_does_not_start_is_reported(settings):
    status, report = scripted(settings, "locked")
    assert status == 1
    assert rows(report) == {"locked": ("not run", ""), "start-up": ("CRASHED", "RuntimeError: The TPU is in use.")}


@pytest.mark.parametrize(
    ("text", "private"),
    [
        ('File "/home/ada/env/lib/python3.12/site-packages/jax/_src/api.py", line 3', "ada"),
        ('File "/srv/ada/clone/torch_tpu_bridge/cli.py", line 3', "ada"),
        ("No such file: '/mnt/ada/weights/config.json'", "ada"),
        ("cannot reach 10.130.0.7:8471.", "130"),
        ("ipv6:[fd20:1a::7]:8471 and fe80::1", "fd20|fe80"),
        ("dns:///ada-0.us-east5-a.c.ada.internal failed", "ada"),
        ("ada-0.pods.svc.cluster.local is down, as are ada-1:8476 and t1v-n-0ada-w-1", "ada"),
        ("401 for https://ada:pw@hub.example/ada/model or gs://ada/x, by ada@example.org", "ada|pw"),
        ("Authorization: Bearer ada, token=ada, hf_adaadaadaadaadaadaada", "ada"),
        ("ada/secret-model has no config", "secret-model"),
        (f"ada.{socket.gethostname()} is down", "ada"),
        (f"{getpass.getuser()} on {socket.gethostname()}", f"{getpass.getuser()}|{socket.gethostname()}"),
    ],
)
def test_private_text_is_redacted(text, private):
    assert not re.search(private, redact(text, private_words({}, ["ada/secret-model"])))


def test_what_explains_a_fault_is_kept():
    text = "12:30:01 libtpu 0.0.53.3 tpu.cc:1234] jit(step)/while/body: jax.lax.dot of bf16[8,128], x[1:2], 3 GB/s"
    assert redact(text, private_words({"TOKENIZERS_PARALLELISM": "step", "TPU_WORKER_ID": "0"}, [])) == text
    assert redact('"/a/site-packages/jax/api.py", "/a/torch_tpu_bridge/cli.py"', []) == (
        '"jax/api.py", "torch_tpu_bridge/cli.py"'
    )


def test_nan_in_any_result_fails(settings):
    form = kernels.KernelForm(lambda x: (x, x * jnp.nan), lambda x: (x, x), lambda inputs: ([inputs.normal(3)], {}))
    assert kernels.check_form(form, "float32", settings, CPU).status is Status.FAILED


def test_a_fallback_to_xla_does_not_count_for_the_pallas_kernel(settings):
    form = kernels.KernelForm(jnp.negative, np.negative, lambda inputs: ([inputs.normal(3)], {}))
    assert kernels.check_form(form, "float32", settings, CPU).status is Status.SKIPPED
    assert kernels.check_form(form, "float32", settings, TPU).status is Status.FAILED


def test_one_device_is_not_held_against_itself(settings):
    variant = models.VARIANTS["N devices against one, tensor parallel"]
    assert models.check_variant(None, variant, settings, TPU._replace(devices=1)).status is Status.SKIPPED


@pytest.mark.parametrize(("looped", "status"), [(99.0, Status.PASSED), (80.0, Status.FAILED)])
def test_a_slow_layer_loop_fails_only_on_a_tpu(settings, looped, status):
    timed = speeds.ModelSpeeds(None, settings)
    timed._rates = {True: {1: 100.0, 64: looped}, False: {1: 100.0, 64: 100.0}}
    timed._has_loop = True
    assert timed.loop_against_unrolled(TPU).status is status
    assert timed.loop_against_unrolled(CPU).status is Status.MEASURED


@pytest.mark.parametrize(
    ("kind", "devices", "name"),
    [
        ("TPU v4", 4, "v4-8"),
        ("TPU v5 lite", 1, "v5e-1"),
        ("TPU v5", 8, "v5p-16"),
        ("TPU v6 lite", 8, "v6e-8"),
        ("TPU7x", 8, "tpu7x-8"),
        ("TPU v6 lite", 3, None),
        ("TPU v3", 8, None),
    ],
)
def test_names_the_slice_that_it_is_on(kind, devices, name):
    assert models.slice_name(TPU._replace(kind=kind, devices=devices)) == name


@pytest.mark.e2e
def test_the_command_checks_and_measures_with_its_released_flags(tmp_path):
    tiny.save(tmp_path / "mine", num_hidden_layers=4)
    flags = [
        "--tensor-parallel=2",
        "--sequences=3",
        "--context=20",
        "--prompt-tokens=4",
        "--new-tokens=3",
        "--load-format=auto",
    ]
    only = "causal, bfloat16", "tensor parallel in bfloat16", "speed", "precompiled"
    done = bench(tmp_path, "mine", *flags, "--trust-remote-code", *(f"--only={text}" for text in only))
    report = (tmp_path / "bench-report.md").read_text()
    number = r"[\d.,e-]*[1-9][\d.,e-]*"
    expected = [
        ("agrees off a TPU", rf"differs by {number} .*, interpreted"),
        ("agrees off a TPU", r"differs by .* on 2 device\(s\)"),
        ("measured", rf"3 x 20 tokens on one device: {number} GB/s, interpreted"),
        ("measured", rf"MODEL on 2 .*: {number} at batch 1, {number} at batch 3"),
        ("measured", rf".* {number}% at batch 1, {number}% at batch 3"),
        ("agrees off a TPU", ".*compiled nothing"),
    ]
    for (status, detail), (want, pattern) in zip(rows(report).values(), expected, strict=True):
        assert status == want, report
        assert re.fullmatch(pattern, detail)
    assert (done.returncode, "This is not a TPU" in report) == (0, True)


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("./nowhere", "no model folder at ./nowhere"),
        ("--only=nothing", "No check has 'nothing'"),
        ("--tensor-parallel=99", "tensor_parallel is 99"),
        ("--report=absent/report.md", "cannot be written"),
    ],
)
def test_a_mistake_ends_in_a_message_before_any_check(tmp_path, flag, message):
    done = bench(tmp_path, flag)
    assert (done.returncode, done.stdout, message in done.stderr) == (1, "", True)
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_every_check_holds_with_no_model(tmp_path):
    done = bench(tmp_path, "--tensor-parallel=4")
    assert done.returncode == 0, done.stdout
    assert len(rows((tmp_path / "bench-report.md").read_text())) > 2 * len(kernels.FORMS)


@pytest.mark.long
def test_a_missed_cache_and_a_wrong_model_fail(settings):
    def other_options(folder, **options):
        return ttb.load(folder, **options | {"max_num_seqs": 5})

    def rounded_if_parallel(folder, **options):
        return ttb.load(folder, **options, quantization="int8" if options["tensor_parallel"] > 1 else None)

    settings = replace(settings, environment=dict(os.environ))
    missed = models.check_precompiled(other_options, settings, CPU)
    assert (missed.status, "a new process compiled" in missed.detail) == (Status.FAILED, True)
    variant = models.VARIANTS["N devices against one, tensor parallel"]
    assert models.check_variant(rounded_if_parallel, variant, settings, CPU).status is Status.FAILED


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    ["sliding window", "chunks", "soft cap", "sinks", "ALiBi", "int8 cache", "bidirectional", "bidirectional window"],
)
def test_at_a_tpus_context_a_kernel_that_ignores_its_form_fails(settings, name):
    form = kernels.FORMS[f"attention, {name}"]

    def plain(*args, attention_config):
        return form.reference(*args[:6], attention_config=AttentionConfig(attention_config.scale))[0]

    ignoring = form._replace(kernel=plain, reference=lambda *args, **options: form.reference(*args, **options)[0])
    assert kernels.check_form(ignoring, "bfloat16", replace(settings, context=4096), CPU).status is Status.FAILED


def traced_at_full_size(mesh, form, dtype):
    args, options = form.arguments(kernels.RandomInputs(np.random.default_rng(0), dtype, 4096, full_size=True))
    return kernels.jit_on(mesh, partial(form.kernel, **options)).trace(*shapes_on(mesh, args))


def shapes_on(mesh, arrays):
    replicated = NamedSharding(mesh, PartitionSpec())
    types = jax.tree.map(jax.typeof, arrays)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated), types)


@pytest.mark.long
def test_every_pallas_form_reaches_mosaic_at_a_tpus_sizes(monkeypatch, request):
    monkeypatch.setattr(tpu_info, "get_device_kind", lambda: TPU.kind)
    monkeypatch.setattr(tpu_info, "get_num_device_cores", lambda: 1)
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    with jax.set_mesh(mesh := make_mesh(1)):
        for name, form in kernels.FORMS.items():
            traced = traced_at_full_size(mesh, form, "bfloat16")
            assert ("pallas_call" in str(traced.jaxpr)) == form.is_pallas, name
            assert ("tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()) == form.is_pallas, name


@pytest.mark.tpu_compiler
def test_it_knows_each_chip_and_times_no_copy_of_the_cache():
    for generation, chip in CHIPS.items():
        assert Slice.all_of(generation)[0].devices[0].device_kind == chip.kind
    mesh = make_mesh(1, Slice.named("v6e-1").devices)
    problem = shapes_on(mesh, jax.eval_shape(partial(speeds.decode_problem, 64, 4096)))
    assert speeds.decode_program(mesh, 32).lower(problem).compile().memory_analysis().temp_size_in_bytes < 2**26


@pytest.mark.tpu_compiler
@pytest.mark.parametrize("dtype", ["bfloat16", tiny.long("float32")])
@pytest.mark.parametrize("name", [name if name == "attention, causal" else tiny.long(name) for name in kernels.FORMS])
def test_every_form_compiles_for_a_tpu(name, dtype):
    form = kernels.FORMS[name]
    with jax.set_mesh(mesh := make_mesh(1, Slice.named("v6e-1").devices)):
        compiled = traced_at_full_size(mesh, form, dtype).lower().compile()
    assert "tpu_custom_call" in compiled.as_text() or not form.is_pallas


def test_a_host_that_joins_again_at_an_earlier_check_skips_to_the_others(monkeypatch):
    gathered, ran = [], []
    monkeypatch.setattr(suite, "from_each", lambda index: gathered.append(index) or [index, max(index, 2)])
    monkeypatch.setattr(suite.Suite, "_require", lambda *_: None)
    checks = suite.Suite(None, None)
    checks.checks = {name: lambda _, name=name: ran.append(name) for name in "abcd"}
    for name in "abcd":
        checks.run(name, None)
    assert (gathered, ran) == ([0, 3], ["c", "d"])
