"""A process can simulate one device, which then takes over torch.accelerator. So each folder here runs in its own.

To work on one: SIMULATED_DEVICE=hpu scripts/test tests/platforms/simulated/hpu
"""

import os

collect_ignore = [name for name in ("sim", "hpu") if name != os.environ.get("SIMULATED_DEVICE")]
