"""The plug-in for verl. Importing it, which verl's configuration does, turns it on:

    actor_rollout_ref.model.external_lib=reshard.verl

The trainer's ranks then update the replicas as an Updater would, by the Coordinator. _rollout starts that for colocated
replicas, and _manager for standalone ones. _patches has all that changes in verl.
"""

from reshard.verl import _patches

__all__: list[str] = []

_patches.install()
