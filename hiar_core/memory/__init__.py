"""The bytes and FLOPs of a run, and the order and offloading that fit it on one device."""
