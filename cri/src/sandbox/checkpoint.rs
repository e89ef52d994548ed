//! Dumping a container's processes, and starting one from such a dump.
