from habana_frameworks.torch import Machine


def is_lazy():
    return Machine.lazy
