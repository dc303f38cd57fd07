"""Hands whole tensors to SGLang's own loader, through its public routes. All of this runs in the trainer's process.

`groups` cuts an iterator's tensors into groups (level 1), or the Sender assembles them itself (level 2). They are
compared with the headers of the engine's `checkpoint`, and `payloads` packs each group for one request, in shared
memory if `shared_memory` finds that the engine can open that. `watch` fails an update whose tensors change meanwhile,
and `repacking` refuses one that SGLang would leave in the wrong layout.
"""
