"""Learns a rank's layout by running the engine's own `load_weights` on stand-ins: meta tensors, which have no memory.

1. `weights` lists the model's parameters in the form that its loader knew, before any post-processing, by layer.
2. `trace` puts a stand-in in the place of each, and hands the loader a stand-in for each of the trainer's tensors.
3. The recorder of `_tracing` notes, in each stand-in's contents, which boxes hold which elements of which tensor.
4. `plan` turns those contents into buffers. A parameter that the loader only copies to is sent as shards. Every other
   tensor is a fallback, which goes whole through the loader in each update.
5. `check` can confirm the plan, by running the loader on real tensors.

Beforehand, `scope` finds the part of the model that the trainer holds, such as the language model without its towers.
For an engine in block FP8, `fp8` traces once beforehand, to learn which tensors must be quantised.
"""
