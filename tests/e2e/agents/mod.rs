//! containerd's API, as the node's agents and ctr use it.
