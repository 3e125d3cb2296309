"""LoRA: adapters on the host, their slots on the device, and how many a step may use."""
