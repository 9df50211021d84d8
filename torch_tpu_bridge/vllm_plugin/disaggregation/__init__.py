"""The scheduler's side of disaggregated prefill and decode. The worker's side is `features/kv_transfer.py`."""
