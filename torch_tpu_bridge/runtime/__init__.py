"""The compiled step and what it takes: the batch record, the cache and the sampler. Every front door shares these."""
