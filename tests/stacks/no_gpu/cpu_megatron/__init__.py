"""With this, verl trains with Megatron-Core and Megatron-Bridge on a CPU. verl loads it if ENVIRONMENT is set.

Megatron's own model, schedules, data parallelism and distributed optimizer do the work.
"""

import cpu_verl

ENVIRONMENT = dict(
    VERL_USE_EXTERNAL_MODULES=cpu_verl.ENVIRONMENT["VERL_USE_EXTERNAL_MODULES"] + ",cpu_megatron.install"
)

# verl's arguments that turn off the fused kernels for which there is no stand-in.
UNFUSED = " ".join(
    f"+actor_rollout_ref.actor.megatron.override_transformer_config.{kernel}_fusion=false"
    for kernel in ("apply_rope", "gradient_accumulation", "moe_permute")
)
