//! Checkpoints of containers and pods, by the real CRIU.
