from habana_frameworks.torch import calls


def mark_step(device_str="", sync=False):
    calls["mark_step"] += 1
