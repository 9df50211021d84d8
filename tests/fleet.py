"""A prefill engine and a decode engine in this process, and what a proxy does between them."""

import itertools
import time
from contextlib import contextmanager

import serving
import tiny

PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None, "remote_block_ids": None}
_NUMBERS = itertools.count()


def transfer_config(role, policy="fail", **settings):
    return {
        "kv_connector": "BridgeConnector",
        "kv_role": role,
        "kv_port": 0,
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": settings,
    }


def scheduler(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def transfer_feature(llm):
    from torch_tpu_bridge.vllm_plugin.features.kv_transfer import KVTransfer

    return serving.runner(llm).features.find(KVTransfer)


class Pair:
    """The two engines, which take turns. `ended` has each request's last output, or its error."""

    def __init__(self, producer, consumer):
        self.producer = producer
        self.consumer = consumer
        self.ended = {}

    def submit(self, llm, prompt, count, transfer, adapter=None, **options):
        name = f"request {next(_NUMBERS)}"
        params = serving.greedy(count, extra_args={"kv_transfer_params": transfer}, **options)
        params.output_kind = serving.vllm.sampling_params.RequestOutputKind.FINAL_ONLY
        llm.llm_engine.add_request(name, {"prompt_token_ids": list(prompt)}, params, lora_request=adapter)
        return name

    def step(self, engines=None):
        for llm in engines or (self.producer, self.consumer):
            self.ended |= {result.request_id: result for result in llm.llm_engine.step() if result.finished}

    def until(self, condition, engines=None):
        deadline = time.monotonic() + 100
        while not condition():
            assert time.monotonic() < deadline
            self.step(engines)
            time.sleep(0.001)

    def results(self, names, engines=None):
        self.until(lambda: self.ended.keys() >= set(names), engines)
        return [self.ended.pop(name) for name in names]

    def tickets(self, prompts, adapter=None):
        names = [self.submit(self.producer, prompt, 1, PREFILL, adapter) for prompt in prompts]
        return [result.kv_transfer_params for result in self.results(names)]

    def decode(self, prompts, tickets, count=4, adapter=None):
        pairs = zip(prompts, tickets, strict=True)
        return self.results([self.submit(self.consumer, prompt, count, ticket, adapter) for prompt, ticket in pairs])

    @contextmanager
    def counting(self):
        """A list of how many tokens the consumer computes in each step."""
        runner = serving.runner(self.consumer)
        execute = runner.execute
        counts = []
        runner.execute = lambda schedule: counts.append(schedule.total_num_scheduled_tokens) or execute(schedule)
        try:
            yield counts
        finally:
            del runner.execute

    def assert_transfers(self, module, prompts, count=4, adapter=None):
        """The answers are eager PyTorch's, and of each prompt the consumer has computed the last token alone."""
        tickets = self.tickets(prompts, adapter)
        with self.counting() as counts:
            results = self.decode(prompts, tickets, count, adapter)
        tiny.assert_greedy(module, prompts, serving.completions(results), count)
        assert sum(counts) == len(prompts) * count

    def assert_nothing_leaked(self):
        engines = self.producer, self.consumer
        self.until(lambda: not any(scheduler(llm).has_requests() for llm in engines))
        for llm in engines:
            serving.assert_nothing_leaked(llm)
            assert not transfer_feature(llm)._pulls


@contextmanager
def engines(folder, producer, consumer, **both):
    options = serving.QUICK | {"max_model_len": 128} | both
    with (
        serving.serve(folder, **options | {"kv_transfer_config": transfer_config("kv_producer")} | producer) as first,
        serving.serve(folder, **options | {"kv_transfer_config": transfer_config("kv_consumer")} | consumer) as second,
    ):
        yield first, second


@contextmanager
def pair(folder, producer, consumer, **both):
    with engines(folder, producer, consumer, **both) as started:
        yield (made := Pair(*started))
        made.assert_nothing_leaked()
