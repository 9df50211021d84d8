"""Patches by which a worker reaches vLLM's scheduler, to fail a request or to clear the prefix cache."""

import copy
import time
from functools import cache, wraps
from typing import Any
from weakref import WeakValueDictionary


@cache
def schedulers(scheduler: Any) -> WeakValueDictionary[int, Any]:
    """The instances of `Scheduler` made from now on, by the `id` of their configs. They act on a step's `failures`.

    A worker cannot clear the prefix cache or fail one request, and its scheduler can. Drop this when a worker can.
    """
    instances = WeakValueDictionary[int, Any]()
    initialize = scheduler.__init__
    update = scheduler.update_from_output

    @wraps(initialize)
    def initialize_and_register(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        instances[id(self.vllm_config)] = self
        # Our loads run in order with the steps. And while a free is deferred, the prefix cache cannot be cleared.
        self.defer_block_free = False

    @wraps(update)
    def fail_and_update(self: Any, scheduler_output: Any, model_output: Any) -> Any:
        for request_id, failure in getattr(model_output, "failures", {}).items():
            _fail_or_retry(self, request_id, failure)
        return update(self, scheduler_output, model_output)

    scheduler.__init__ = initialize_and_register
    scheduler.update_from_output = fail_and_update
    return instances


@cache
def let_connectors_settle(scheduler: Any) -> None:
    """Have a scheduler's connector say which transfers have ended or failed, and let go of its blocks when it must.

    That is for one that has `settle`, `cancel_all` and `void_tickets`. vLLM hears of endings only from workers, gives a
    failure no cause, cannot clear its cache during a transfer, and neither pauses nor exits while blocks are held for
    one. Drop this when a connector can see to these itself.
    """
    update = scheduler.update_from_output
    reset = scheduler.reset_prefix_cache
    pause = scheduler.set_pause_state
    finish = scheduler.finish_requests

    @wraps(update)
    def settle_and_update(self: Any, scheduler_output: Any, model_output: Any) -> Any:
        if not hasattr(self.connector, "settle"):
            return update(self, scheduler_output, model_output)
        ended, errors = self.connector.settle(model_output.kv_connector_output)
        model_output.kv_connector_output = ended
        self.grammar_compile_error_reqs |= errors
        outputs = update(self, scheduler_output, model_output)
        for name in ended.failed_recving & self.requests.keys():
            _start_over(self, self.requests[name])
        return outputs

    @wraps(reset)
    def cancel_and_reset(self: Any, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        if reset_running_requests and hasattr(self.connector, "cancel_all"):
            self._update_from_kv_xfer_finished(self.connector.cancel_all())
            for request in [each for each in self.kv_holding_waiting if each.kv_transfer_params and not each.resumable]:
                _start_over(self, request)
        return reset(self, reset_running_requests, reset_connector)

    @wraps(pause)
    def void_and_pause(self: Any, pause_state: Any) -> None:
        if pause_state.name != "UNPAUSED" and hasattr(self.connector, "void_tickets"):
            self.connector.void_tickets()
        pause(self, pause_state)

    @wraps(finish)
    def void_and_finish(self: Any, request_ids: Any, finished_status: Any) -> Any:
        if request_ids is None and hasattr(self.connector, "void_tickets"):
            self.connector.void_tickets()
        return finish(self, request_ids, finished_status)

    scheduler.update_from_output = settle_and_update
    scheduler.reset_prefix_cache = cancel_and_reset
    scheduler.set_pause_state = void_and_pause
    scheduler.finish_requests = void_and_finish


def forget_computed(scheduler: Any) -> None:
    """Clear a scheduler's prefix, encoder and offloaded caches, and the computed tokens of its running requests.

    Drop this with `schedulers`.
    """
    scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    scheduler.reset_encoder_cache()


def _fail_or_retry(scheduler: Any, request_id: str, failure: Any) -> None:
    request = scheduler.requests.get(request_id)
    if not request or request.is_finished() or (request.drop_stale_output and request.num_stale_output_tokens):
        return  # async scheduling ran a step whose output nobody wants
    if failure.evict:
        caches = scheduler.kv_cache_manager
        for manager, blocks in zip(
            caches.coordinator.single_type_managers, caches.get_block_ids(request_id), strict=True
        ):
            manager.block_pool.evict_blocks(set(blocks))  # recurrent state has a pool of its own
        if scheduler.connector:
            scheduler.reset_connector_cache()  # offloaded pages can only be dropped all at once
    if failure.retry:
        _recompute(scheduler, request)
    else:
        scheduler.grammar_compile_error_reqs[request_id] = failure.error  # it ends the requests that it finds there


def _recompute(scheduler: Any, request: Any) -> None:
    """Preempt the request, and have it start again without the prefix cache."""
    field = "sampling_params" if request.sampling_params else "pooling_params"
    params = copy.copy(getattr(request, field))  # the samples of one prompt may share them
    params.skip_reading_prefix_cache = True
    setattr(request, field, params)
    if request in scheduler.running:
        scheduler.running.remove(request)
        scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)


def _start_over(scheduler: Any, request: Any) -> None:
    """Free the blocks of a request whose transfer has ended in vain, and queue it with those that have none.

    Where vLLM leaves it, it would keep back the requests that hold the blocks which it waits for.
    """
    request.num_computed_tokens = 0
    if request.request_id in scheduler.finished_recving_kv_req_ids:
        scheduler.failed_recving_kv_req_ids.add(request.request_id)
        scheduler._handle_blocked_waiting_request(request)
    scheduler.kv_cache_manager.free(request)
    scheduler._unreserve_parked(request)
    scheduler.kv_holding_waiting.remove_request(request)
    scheduler.deferred_waiting.discard(request)
    scheduler.waiting.prepend_request(request)
