"""Patches to vLLM.

Only `vllm_plugin` may import vLLM, so it hands each patch the class or module to change, and these are typed `Any`.
"""
