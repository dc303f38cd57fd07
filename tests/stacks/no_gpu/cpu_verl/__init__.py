"""A platform for verl on which the CPU takes the place of each GPU. verl loads it if ENVIRONMENT is set.

Ray is told of GPUs that are not there, so verl places its workers and replicas as it always does.
"""

ENVIRONMENT = dict(VERL_USE_EXTERNAL_MODULES="cpu_verl.platform", VERL_PLATFORM="nvidia", VERL_ENGINE_DEVICE="cuda")
