"""The plug-in for verl. Importing it, which verl's configuration does, turns it on:

    actor_rollout_ref.model.external_lib=reshard.verl

verl's order of aborting, waking and resuming is kept, but each replica goes through it alone, and the step that writes
the weights is ours. _patches has all that changes in verl.
"""

from reshard.verl import _patches

__all__: list[str] = []

_patches.install()
