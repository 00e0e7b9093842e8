//! What loading relocatable objects and running them must know of a CPU.

/// The relocations of a CPU's psABI, and the stubs and tables that a loader writes for them.
pub(crate) trait ObjectSupport: Sync {}
