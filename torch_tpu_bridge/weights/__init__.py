"""Takes a checkpoint to the devices: its files, conversion, quantization, the parameter store and live updates."""
