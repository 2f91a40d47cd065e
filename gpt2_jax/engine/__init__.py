"""Generation on the host: continuous batching over a paged cache. docs/engine.md explains the design.

`options` and `request` check a call, and make a `sequence` of each sample. The `scheduler` decides which run and gives
them `pages`; `batch` packs that decision into arrays; `programs` runs them on the device; and `engine` is the loop
around those. `results` and `stream` hand text back to the caller. Beams and meshes take the `static` path instead.
"""
