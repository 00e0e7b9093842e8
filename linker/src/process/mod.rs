//! Links into the running process. It needs glibc on x86-64 Linux.
//!
//! `unsafe` is confined to `memory`, `host`, `carrier`, `running`, `introspection` and
//! `debugger`, and to the calls that hand a caller's promise on to them.

mod bounds;
mod carrier;
mod debugger;
mod elf;
mod header;
mod host;
mod introspection;
mod libraries;
mod memory;
mod running;
mod runtime;
mod session;
mod thread_local;

pub use libraries::{Rival, Rivalry};
pub use memory::Memory;
pub use running::Main;
pub use session::{LinkId, Pending, Session};
